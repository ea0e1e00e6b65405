"""Backend selection for array operations, tile scheduling over threads, and job counts for each backend."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Literal, Protocol

import numpy as np

from gpu_kernels import cost_model
from gpu_kernels.cpu import NumPyBackend
from gpu_kernels.lazy_constant import LazyConstant
from gpu_kernels.pages import release_pages
from gpu_kernels.table import REDUCTIONS, ArrayModule, HostArray
from gpu_kernels.threads import get_default_thread_count, run_tasks
from gpu_kernels.tiling import Index, iterate_tiles

DeviceChoice = Literal["auto", "cpu", "cuda"]
# called with a byte offset into the result and the contiguous tile at that offset
Sink = Callable[[int, HostArray], None]

_MIN_THREADED_ELEMENTS = 1 << 19
_PAGE_RELEASE_THRESHOLD = 1 << 22  # below this size, releasing pages costs time and saves little memory


class DeviceError(Exception):
    """The "cuda" device was requested, and the GPU is missing or has failed."""


class Backend(Protocol):
    name: str

    def choose_tile_size(self, constant: LazyConstant) -> int: ...
    def evaluate(self, tile: LazyConstant, out: HostArray | None = None) -> HostArray: ...
    def reduce(self, name: str, tile: LazyConstant, axes: tuple[int, ...]) -> HostArray: ...


def _is_materialized(constant: LazyConstant) -> bool:
    return not constant.steps and constant.source.flags.c_contiguous


class Device:
    """Runs array jobs on the backend that `choice` selects.

    "cuda" uses the GPU for every job that has a kernel, "cpu" never does, and "auto" does where the cost model predicts
    a saving. The decision depends on sizes and `threads`, never on timings, so it is deterministic.
    """

    def __init__(self, choice: DeviceChoice = "auto", threads: int | None = None) -> None:
        self.choice = choice
        self.threads = threads or get_default_thread_count()
        self.counts: Counter[tuple[str, str]] = Counter()  # (job kind, backend name) -> job count
        self.gpu_failure: str | None = None  # the error after which "auto" fell back to the CPU
        self._is_startup_amortized = False
        self._cpu = NumPyBackend(self.threads)
        if choice == "cuda" and self._gpu is None:
            raise DeviceError("device 'cuda' needs CuPy and a CUDA GPU, but CuPy is not installed or found no GPU")

    def evaluate(self, constant: LazyConstant, job: str = "folds") -> HostArray:
        result = np.empty(constant.shape, constant.dtype)
        backend = self._select_backend(job, constant)

        def fill_tile(index: Index) -> None:
            self._run_with_fallback(backend, lambda selected: selected.evaluate(constant.select(index), result[index]))

        self._run_tasks(
            [
                partial(fill_tile, index)
                for _, index in iterate_tiles(constant.shape, backend.choose_tile_size(constant))
            ],
            constant.size,
        )
        return result

    def stream(self, jobs: Iterable[tuple[LazyConstant, Sink]]) -> None:
        """Pass each constant's tiles to its sink, from several threads, and release the source pages that were read."""

        def emit_tile(
            backend: Backend, constant: LazyConstant, sink: Sink, start: int, index: Index, is_last: bool
        ) -> None:
            tile = constant.select(index)
            contiguous = tile.source.flags.c_contiguous
            out = (
                tile.source
                if _is_materialized(tile)
                else self._run_with_fallback(backend, lambda selected: selected.evaluate(tile))
            )
            sink(start * constant.dtype.itemsize, out)
            # The tiles of a transposed source share their pages.
            if element_count > _PAGE_RELEASE_THRESHOLD and (contiguous or is_last):
                release_pages(tile.source if contiguous else constant.source)

        tasks: list[Callable[[], None]] = []
        element_count, jobs = 0, list(jobs)
        self._should_use_gpu(
            sum(cost_model.estimate_fold_saving(constant, self.threads) for constant, _ in jobs),
            cost_model.FOLD_STARTUP_COST,
        )
        for constant, sink in jobs:
            backend = self._cpu if _is_materialized(constant) else self._select_backend("folds", constant)
            tile_ranges = list(iterate_tiles(constant.shape, backend.choose_tile_size(constant)))
            tasks += [
                partial(emit_tile, backend, constant, sink, *tile_range, tile_range is tile_ranges[-1])
                for tile_range in tile_ranges
            ]
            element_count += constant.size
        self._run_tasks(tasks, element_count)

    def reduce(self, name: str, constant: LazyConstant, axes: tuple[int, ...], job: str = "folds") -> HostArray:
        """Apply the float reduction `name` over `axes` in float64, keeping the reduced axes with length 1."""
        reduction, backend = REDUCTIONS[name], self._select_backend(job, constant)
        total = np.full([1 if axis in axes else n for axis, n in enumerate(constant.shape)], reduction.identity)
        if not constant.size:
            return total

        def reduce_tile(index: Index) -> HostArray:
            return self._run_with_fallback(
                backend, lambda selected: selected.reduce(name, constant.select(index), axes)
            )

        indices = [index for _, index in iterate_tiles(constant.shape, backend.choose_tile_size(constant))]
        for index, tile_result in zip(
            indices, self._run_tasks([partial(reduce_tile, index) for index in indices], constant.size)
        ):
            result_index: Index = tuple(
                slice(None) if axis in axes else axis_slice for axis, axis_slice in enumerate(index[:-1])
            )
            target = total[result_index or ...]
            reduction.combine(target, tile_result, out=target)
        return total

    def compute_buffer_sizes(self, shapes: Sequence[Sequence[int]], item_sizes: Sequence[int]) -> list[float]:
        """Compute RequiredBufferSizeForShape for each of `shapes`, without overflow; NaN for a negative dimension."""
        if not shapes:
            return []
        max_rank = max(map(len, shapes))
        ones = (1,) * max_rank
        rows = [(size, *shape, *ones[len(shape) :]) for shape, size in zip(shapes, item_sizes)]
        products = self.reduce("buffer_size", LazyConstant(np.array(rows, np.float64)), (1,), "buffer_checks")
        sizes: list[float] = products.ravel().tolist()
        return sizes

    def select_array_module(self, job: str, cost: float, portable: bool = True) -> ArrayModule:
        """Return NumPy or CuPy for a `job` that the caller expresses in array operations.

        `cost` is its estimated number of elementary arithmetic operations. A job that is not `portable` always uses
        NumPy.
        """
        if (
            portable
            and self._should_use_gpu(
                cost_model.estimate_graph_saving(cost, self.threads), cost_model.GRAPH_STARTUP_COST
            )
            and self._gpu is not None
        ):
            import cupy

            self.counts[job, self._gpu.name] += 1
            return cupy
        self.counts[job, self._cpu.name] += 1
        return np

    @cached_property
    def _gpu(self) -> Backend | None:
        from gpu_kernels import cuda

        return cuda.open_backend()

    def _should_use_gpu(self, saving: float, startup_cost: float) -> bool:
        if self.choice != "auto":
            return self.choice == "cuda"
        self._is_startup_amortized |= saving >= startup_cost
        return self._is_startup_amortized and saving >= cost_model.MIN_SAVING and not self.gpu_failure

    def _select_backend(self, job: str, constant: LazyConstant) -> Backend:
        backend: Backend = self._cpu
        if (
            self._should_use_gpu(cost_model.estimate_fold_saving(constant, self.threads), cost_model.FOLD_STARTUP_COST)
            and self._gpu is not None
        ):
            from gpu_kernels.source import has_kernel

            backend = self._gpu if has_kernel(constant) else backend
        self.counts[job, backend.name] += 1
        return backend

    def _run_with_fallback[T](self, backend: Backend, function: Callable[[Backend], T]) -> T:
        with np.errstate(all="ignore"):
            if backend is not self._cpu and not self.gpu_failure:
                try:
                    return function(backend)
                except Exception as error:  # CuPy's driver, compiler and memory errors share no narrower base
                    if self.choice == "cuda":
                        raise DeviceError(f"the GPU failed: {error}") from error
                    self.gpu_failure = str(error) or type(error).__name__
            return function(self._cpu)

    def _run_tasks[T](self, tasks: Sequence[Callable[[], T]], element_count: int) -> list[T]:
        return run_tasks(tasks, self.threads if element_count >= _MIN_THREADED_ELEMENTS else 1)
