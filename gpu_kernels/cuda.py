"""The CuPy backend. Each in-flight tile has its own stream, so one tile's transfers overlap another's computation.

Kernels access pinned host memory directly where the access is sequential. That needs fewer calls than copying, and
each call ends by reacquiring the GIL.
"""

import queue
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from gpu_kernels.lazy_constant import LazyConstant
from gpu_kernels.source import (
    DType,
    KernelSignature,
    generate_elementwise_source,
    generate_reduction_source,
    get_storage_dtype,
)
from gpu_kernels.table import Array, HostArray
from gpu_kernels.tiling import get_memory_order

# These limits bound pinned memory to a few hundred megabytes, and give a medium-sized tensor a tile for each thread.
_MIN_TILE_ELEMENTS, _MAX_TILE_ELEMENTS, _TARGET_TILE_COUNT = 1 << 20, 1 << 22, 16


class CuPyBackend:
    name = "cupy"

    def __init__(self, cupy: Any, cupyx: Any) -> None:
        self._cupy, self._cupyx = cupy, cupyx
        self._idle_streams = queue.SimpleQueue[Any]()  # CuPy's memory pool reuses freed memory only on the same stream
        self._get_elementwise_kernel = cache(
            lambda signature: cupy.ElementwiseKernel(**generate_elementwise_source(signature))
        )
        self._get_reduction_kernel = cache(
            lambda name, dtype: cupy.ReductionKernel(**generate_reduction_source(name, dtype))
        )

    def choose_tile_size(self, constant: LazyConstant) -> int:
        return min(max(constant.size // _TARGET_TILE_COUNT, _MIN_TILE_ELEMENTS), _MAX_TILE_ELEMENTS)

    def evaluate(self, tile: LazyConstant, out: HostArray | None = None) -> HostArray:
        with self._acquire_stream() as staging_buffers:
            pinned: HostArray = self._cupyx.empty_pinned(tile.shape, get_storage_dtype(tile.dtype))
            self._compute_tile(tile, staging_buffers, self._map_to_device(pinned))
        pinned = pinned.view(tile.dtype)
        if out is None:
            return pinned
        out[...] = pinned
        return out

    def reduce(self, name: str, tile: LazyConstant, axes: tuple[int, ...]) -> HostArray:
        with self._acquire_stream() as staging_buffers:
            kernel = self._get_reduction_kernel(name, tile.dtype)
            result: HostArray = kernel(self._compute_tile(tile, staging_buffers), axis=axes, keepdims=True).get()
        return result

    @contextmanager
    def _acquire_stream(self) -> Iterator[list[HostArray]]:
        """Run the block on an idle stream. Yield a list that keeps pinned buffers alive until synchronization."""
        try:
            stream = self._idle_streams.get_nowait()
        except queue.Empty:
            stream = self._cupy.cuda.Stream(non_blocking=True)
        staging_buffers: list[HostArray] = []
        with stream:
            yield staging_buffers
            stream.synchronize()
        self._idle_streams.put(stream)

    def _map_to_device(self, pinned: HostArray) -> Array:
        memory = self._cupy.cuda.UnownedMemory(pinned.ctypes.data, pinned.nbytes, pinned, 0)
        return self._cupy.ndarray(pinned.shape, pinned.dtype, self._cupy.cuda.MemoryPointer(memory, 0))

    def _compute_tile(self, tile: LazyConstant, staging_buffers: list[HostArray], result: Array = None) -> Array:
        source = self._upload_array(tile.source, staging_buffers, direct=tile.source.flags.c_contiguous)
        if result is None and not tile.steps and source.shape == tile.shape and source.flags.c_contiguous:
            return source
        operands = [
            self._upload_array(step.operand, staging_buffers) for step in tile.steps if step.operand is not None
        ]
        result = self._cupy.empty(tile.shape, get_storage_dtype(tile.dtype)) if result is None else result
        return self._get_elementwise_kernel(KernelSignature.from_constant(tile))(source, *operands, result)

    def _upload_array(self, array: HostArray, staging_buffers: list[HostArray], direct: bool = False) -> Array:
        """Copy each distinct element of `array` once, in memory order. The kernel transposes and broadcasts."""
        compact = array[(*(slice(None) if stride else slice(0, 1) for stride in array.strides), ...)]
        if compact.size == 1 and array.size > 1:  # passed as a scalar kernel argument
            return compact.reshape(()).view(get_storage_dtype(array.dtype))[()]
        order = get_memory_order(compact)
        ordered = compact.transpose(order)
        dtype: DType = get_storage_dtype(array.dtype)
        staging_buffers.append(self._cupyx.empty_pinned(ordered.shape, dtype))
        np.copyto(staging_buffers[-1].view(array.dtype), ordered)
        if direct:
            return self._map_to_device(staging_buffers[-1]).transpose(np.argsort(order).tolist())
        device_array = self._cupy.empty(ordered.shape, dtype)
        device_array.set(staging_buffers[-1], self._cupy.cuda.get_current_stream())
        return device_array.transpose(np.argsort(order).tolist())


@cache
def open_backend() -> CuPyBackend | None:
    """Return the CuPy backend, or None if CuPy, the driver or a GPU is missing."""
    try:
        import cupy
        import cupyx

        return CuPyBackend(cupy, cupyx) if cupy.cuda.runtime.getDeviceCount() else None
    except (ImportError, RuntimeError):
        return None
