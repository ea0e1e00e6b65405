"""Evaluating the float graph on samples to collect tensor statistics."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batchconv._utils.progress import track_progress
from batchconv.diagnostics import ConversionError, DiagnosticError, Origin, Problem
from batchconv.interpreter import BatchedValue, Deadline, Interpreter, InvalidValues, OpaqueOpRunner
from batchconv.interpreter.batching import can_batch
from batchconv.interpreter.cost_model import estimate_evaluation_cost
from batchconv.interpreter.parallel import map_in_threads, should_use_threads
from batchconv.interpreter.placement import can_run_on_cupy, run_on_best_backend
from batchconv.ir import Graph, Node
from batchconv.ir.types import F32
from batchconv.ops.convolution import Convolution
from batchconv.ops.linear import FullyConnected, Softmax
from batchconv.quantize.datasets.sequence import list_shapes
from batchconv.quantize.graphs import UseMap
from batchconv.quantize.samples import Sample, subsample_evenly
from gpu_kernels import Array, ArrayModule, Device, HostArray, to_host
from gpu_kernels.ranges import compute_channel_min_max, select_extreme_values

_MAX_EXTREME_COUNT = 32
# Samples are evaluated in groups of about this cost, which fit a CPU's cache or saturate a GPU.
_CPU_GROUP_COST, _GPU_GROUP_COST = 1e7, 8e9
_MAX_GROUP_SIZE = 64
_MIN_TRACKED_COST = 1e9  # a cheaper calibration is too short for a progress display
_PATCH_GROUPS = 256
_PATCH_ELEMENTS = 1 << 19
_MIN_PATCH_COUNT, _MAX_PATCH_COUNT = 256, 1024
_TIMEOUT_PER_SAMPLE = 600  # so that an infinite loop is reported

_Batch = tuple[range, list[Sample]]  # sample indices, and those samples


@dataclass
class TensorStatistics:
    """The statistics of one tensor across all samples."""

    min_max: HostArray  # [count, 2, channels]: the lowest per-sample minima and highest per-sample maxima
    element_count: int
    observation_count: int  # samples, or loop iterations


@dataclass
class Statistics:
    tensors: dict[Node, TensorStatistics] = field(default_factory=dict)
    # By weight constant: sampled input patches of its layer, as [rows, taps, channels].
    patches: dict[Node, HostArray] = field(default_factory=dict)
    # By softmax: the minimum over all rows of the maximum logit.
    min_top_logits: dict[Node, float] = field(default_factory=dict)


def calibrate(
    graph: Graph, samples: Sequence[Sample], device: Device, opaque_op_runner: OpaqueOpRunner | None = None
) -> Statistics:
    if not samples:
        return Statistics()
    sizes = [sum(map(math.prod, shapes)) for shapes in list_shapes(samples)]
    sample_cost = estimate_evaluation_cost(graph, samples[sizes.index(max(sizes))])
    cost, max_group_size = sample_cost * len(samples), _MAX_GROUP_SIZE if can_batch(graph) else 1

    def run(xp: ArrayModule) -> Statistics:
        group_size = int((_CPU_GROUP_COST if xp is np else _GPU_GROUP_COST) / sample_cost)
        groups = list(_group_samples(samples, min(max(group_size, 1), max_group_size)))
        patch_groups = set(subsample_evenly(groups, _PATCH_GROUPS))
        use_map, patch_sample_count = UseMap(graph), sum(map(len, patch_groups))
        observer = _CalibrationObserver(xp, use_map)

        def observe_batch(batch: _Batch, observer: _CalibrationObserver, interpreter: Interpreter) -> None:
            group, group_samples = batch
            observer.patch_fraction = len(group) / patch_sample_count if group in patch_groups else 0
            interpreter.observer, interpreter.deadline = observer.observe, Deadline(_TIMEOUT_PER_SAMPLE * len(group))
            _evaluate_group(interpreter, graph, group_samples, group.start)

        def create_batch_observer(batch: _Batch) -> _CalibrationObserver:
            # seeded by sample index, so that patches do not depend on thread scheduling
            batch_observer = _CalibrationObserver(xp, use_map, seed=batch[0].start)
            observe_batch(batch, batch_observer, Interpreter(xp))
            return batch_observer

        tracked_groups = track_progress(groups, "Calibrating") if cost >= _MIN_TRACKED_COST else groups
        batches = ((group, list(samples[group.start : group.stop])) for group in tracked_groups)
        if xp is np and should_use_threads(graph, sample_cost):
            for batch_observer in map_in_threads(create_batch_observer, batches):
                observer.merge_statistics(batch_observer)
        else:
            interpreter = Interpreter(xp, opaque_op_runner=opaque_op_runner)
            for batch in batches:
                observe_batch(batch, observer, interpreter)
        return observer.get_statistics()

    try:
        return run_on_best_backend(device, "calibration", cost, run, can_run_on_cupy(graph))
    except NotImplementedError as error:
        hint = "Quantize only the weights, without calibration data."
        raise DiagnosticError(
            "the model has an operator that batchconv cannot evaluate for calibration", hint
        ) from error


def _group_samples(samples: Sequence[Sample], size: int) -> Iterator[range]:
    """Yield ranges of at most `size` consecutive `samples` with equal shapes."""
    for _, run in itertools.groupby(range(len(samples)), list_shapes(samples).__getitem__):
        indices = list(run)
        yield from (range(start, min(start + size, indices[-1] + 1)) for start in indices[::size])


def _evaluate_group(interpreter: Interpreter, graph: Graph, samples: list[Sample], start_index: int) -> None:
    try:
        interpreter.run_batch(graph, samples)
    except InvalidValues as error:
        for index, sample in enumerate(samples if len(samples) > 1 else (), start_index):  # to identify the sample
            _evaluate_group(interpreter, graph, [sample], index)
        problem = Problem(Origin(str(start_index), "calibration sample"), f"the model fails on this sample at {error}")
        raise ConversionError([problem]) from error


def _is_weighted_layer_input(layer: Node, x: Node) -> bool:
    return isinstance(layer.op, Convolution | FullyConnected) and layer.inputs[0] is x and layer.inputs[1].is_constant


def _get_target_patch_count(depth: int) -> int:
    return min(max(_PATCH_ELEMENTS // depth, _MIN_PATCH_COUNT), _MAX_PATCH_COUNT)


class _CalibrationObserver:
    def __init__(self, xp: ArrayModule, use_map: UseMap, seed: int = 0) -> None:
        self.patch_fraction = 1.0  # the fraction of all patches to take from the current samples
        self._xp, self._users = xp, use_map.users
        self._random = np.random.default_rng(seed)
        self._min_max: dict[Node, list[Array]] = {}
        self._counts: dict[Node, list[int]] = {}
        self._patches: dict[Node, list[Array]] = {}
        self._min_top_logits: dict[Node, float] = {}

    def observe(self, node: Node, value: Any) -> Any:
        if node.dtype == F32 and node.constant_data is None:
            if not isinstance(value, BatchedValue):
                self._record(node, value[None], self.patch_fraction)
            elif value.is_ragged:
                for sample_value in value.values:
                    self._record(node, sample_value[None], self.patch_fraction / len(value))
            else:
                self._record(node, value.values, self.patch_fraction)
        return value

    def merge_statistics(self, other: "_CalibrationObserver") -> None:
        for node, min_max in other._min_max.items():
            self._add_min_max(node, self._xp.concatenate(min_max), *other._counts[node])
        for weights, collected_patches in other._patches.items():
            for patches in collected_patches:
                self._add_patches(weights, patches)
        for softmax, logit in other._min_top_logits.items():
            self._add_top_logit(softmax, logit)

    def _add_min_max(self, node: Node, new_min_max: Array, element_count: int, observation_count: int) -> None:
        xp, min_max = self._xp, self._min_max.setdefault(node, [])
        min_max.append(new_min_max)
        if sum(map(len, min_max)) >= 4 * _MAX_EXTREME_COUNT:
            min_max[:] = [select_extreme_values(xp, xp.concatenate(min_max), _MAX_EXTREME_COUNT)]
        counts = self._counts.setdefault(node, [0, 0])
        counts[0] += element_count
        counts[1] += observation_count

    def _add_top_logit(self, softmax: Node, logit: float) -> None:
        self._min_top_logits[softmax] = min(self._min_top_logits.get(softmax, math.inf), logit)

    def _record(self, node: Node, values: Array, patch_fraction: float) -> None:
        """`values` has a leading sample axis."""
        if not values.size:
            return
        channels = values.shape[-1] if node.rank and isinstance(node.shape[-1], int) else 1
        min_max = compute_channel_min_max(self._xp, values.reshape(len(values), -1, channels))
        self._add_min_max(node, min_max, values.size, len(values))
        for user in self._users.get(node, ()):
            if isinstance(user.op, Softmax):
                self._add_top_logit(user, float(values.max(-1).min()))
            elif patch_fraction and _is_weighted_layer_input(user, node):
                self._sample_patches(user, values, patch_fraction)

    def _sample_patches(self, layer: Node, x: Array, patch_fraction: float) -> None:
        op, weights = layer.op, layer.inputs[1]
        assert weights.constant_data is not None
        shape = weights.constant_data.shape
        depth = shape[1] * shape[2] * x.shape[-1] if isinstance(op, Convolution) else shape[1]
        count = math.ceil(_get_target_patch_count(depth) * patch_fraction)
        if isinstance(op, Convolution):
            patches = self._sample_windows(op, shape, x.reshape(-1, *x.shape[2:]), count)
        else:
            rows = x.reshape(-1, 1, depth)
            patches = rows[self._xp.asarray(self._sample_indices(len(rows), count))]
        self._add_patches(weights, patches)

    def _add_patches(self, weights: Node, patches: Array) -> None:
        collected_patches = self._patches.setdefault(weights, [])
        target_count = _get_target_patch_count(math.prod(patches.shape[1:]))
        if not collected_patches or collected_patches[0].shape[1:] == patches.shape[1:]:
            collected_patches.append(patches)
        if len(collected_patches) * len(patches) > 4 * target_count:  # weights that are shared or inside a loop
            del collected_patches[self._random.integers(len(collected_patches))]

    def _sample_indices(self, total: int, count: int) -> HostArray:
        """Return one index from each of `count` equal strata of `range(total)`, so that all samples of a group
        contribute.
        """
        edges = np.arange((count := min(count, total)) + 1) * total // max(count, 1)
        return self._random.integers(edges[:-1], edges[1:])

    def _sample_windows(self, op: Convolution, weights_shape: tuple[int, ...], x: Array, count: int) -> Array:
        xp, windows = self._xp, op.get_windows(weights_shape)
        grid_shape: tuple[Any, ...] = (len(x), *(window.count(length) for window, length in zip(windows, x.shape[1:])))
        batch, *starts = np.unravel_index(self._sample_indices(math.prod(grid_shape), count), grid_shape)
        rows, columns = (
            start[:, None] * w.stride - w.compute_padding(length)[0] + np.arange(w.size) * w.dilation
            for start, w, length in zip(starts, windows, x.shape[1:])
        )
        inner_rows, inner_columns = rows % x.shape[1], columns % x.shape[2]
        inside = (rows == inner_rows)[:, :, None] & (columns == inner_columns)[:, None]
        index = (batch[:, None, None], inner_rows[:, :, None], inner_columns[:, None])
        patches = x[tuple(map(xp.asarray, index))] * xp.asarray(inside[..., None])
        return patches.reshape(len(batch), math.prod(weights_shape[1:3]), x.shape[3])

    def get_statistics(self) -> Statistics:
        xp = self._xp
        tensors = {
            node: TensorStatistics(to_host(xp.concatenate(min_max)), *self._counts[node])
            for node, min_max in self._min_max.items()
        }
        patches = ((weights, xp.concatenate(collected_patches)) for weights, collected_patches in self._patches.items())
        usable = {weights: to_host(rows) for weights, rows in patches if len(rows) and xp.isfinite(rows).all()}
        return Statistics(tensors, usable, self._min_top_logits)
