"""The range of real values that each tensor must represent."""

import math

import numpy as np

from batchconv.ir import DType, Node
from batchconv.ir.traits import ScaleConstraint
from batchconv.ir.types import I8, I16
from batchconv.ops.elementwise import ADD, MUL, Activated
from batchconv.ops.indexing import GatherNd
from batchconv.ops.linear import Softmax
from batchconv.ops.quantization import FakeQuant
from batchconv.ops.reduce import MEAN, TopK
from batchconv.ops.slicing import Gather
from batchconv.quantize.calibration import Statistics, TensorStatistics
from batchconv.quantize.constraints import get_fixed_output_quantization
from batchconv.quantize.graphs import UseMap, is_real
from batchconv.quantize.headroom import add_headroom, estimate_headroom
from batchconv.quantize.parameters import Range, get_qat_range, get_representable_range
from gpu_kernels.ranges import find_clipping_threshold

# An outlier usually matters more than its share of the squared error indicates, and has similar neighbours.
_PEAK_IMPORTANCE = 16
_INT16_MARGIN = 1.5  # int16 has enough levels, so clipping unseen inputs is the greater risk


class Ranges:
    """Observed, trained or op-defined ranges, excluding the values for which every user saturates."""

    def __init__(self, uses: UseMap, statistics: Statistics, dtype: DType, input_ranges: dict[Node, Range]) -> None:
        self._statistics, self._dtype = statistics, dtype
        self.unclipped: dict[Node, Range] = {}  # before any clipping
        self.required: dict[Node, Range] = {}
        reals = [node for node in uses.nodes if is_real(node) and not node.is_constant]
        for node in reals:
            self.unclipped[node] = input_ranges.get(node) or self._compute_unclipped_range(node)
        observed_inputs = [observed for node, observed in statistics.tensors.items() if not node.inputs]
        input_headroom = max(map(estimate_headroom, observed_inputs), default=1.0)
        for node in reversed(reals):
            unsaturated_ranges = (
                []
                if uses.is_graph_output(node)
                else [self._get_unsaturated_input_range(node, user) for user in uses.users[node]]
            )
            bounds, observed = Range.from_union(unsaturated_ranges), statistics.tensors.get(node)
            required = self.unclipped[node].clamp_to(bounds)
            if (
                observed
                and required.is_finite
                and node not in input_ranges
                and not isinstance(node.op, FakeQuant)
                and not _is_table_lookup(node)
            ):
                required = add_headroom(self._clip_outliers(node, observed, required), observed, input_headroom)
                required = required.clamp_to(bounds).clamp_to(get_clamp_range(node))
            self.required[node] = required

    def get_range(self, node: Node) -> Range:
        """Return the unclipped range of the tensor or constant `node`."""
        if node not in self.unclipped:
            value = node.value
            self.unclipped[node] = (
                Range(0, 0) if value is None or not value.size else _create_range(value.min(), value.max())
            )
        return self.unclipped[node]

    def _compute_unclipped_range(self, node: Node) -> Range:
        op = node.op
        if isinstance(op, FakeQuant):
            return get_qat_range(op)
        if (observed := self._statistics.tensors.get(node)) and not _is_table_lookup(node):
            return _create_range(observed.min_max.min(), observed.min_max.max())
        if fixed := get_fixed_output_quantization(op, I8):
            return get_representable_range(fixed, I8)
        if op.shares_scale or op.clamp_range or op.name == MEAN.name:
            return Range.from_union([self.get_range(x) for x in node.inputs if is_real(x)]).clamp_to(
                get_clamp_range(node)
            )
        return get_clamp_range(node)

    def _clip_outliers(self, node: Node, observed: TensorStatistics, unclipped: Range) -> Range:
        if self._dtype == I16:
            return Range(unclipped.low * _INT16_MARGIN, unclipped.high * _INT16_MARGIN)
        if not node.inputs:  # inputs such as pixels often have discrete values that the unclipped range preserves
            return unclipped
        min_max = np.clip(observed.min_max, *unclipped)
        per_peak = observed.element_count / (observed.observation_count * min_max.shape[-1])
        weight = observed.element_count / (_PEAK_IMPORTANCE * min(per_peak, 4))
        high = find_clipping_threshold(np, min_max[:, 1], max(-unclipped.low, 0), 255, weight)
        return Range(-find_clipping_threshold(np, -min_max[:, 0], high, 255, weight), high)

    def _get_unsaturated_input_range(self, node: Node, user: Node) -> Range:
        """Return the range of `node` outside which the result of `user` is constant."""
        op, name = user.op, user.op.name
        depth = math.log(2**16 if self._dtype == I16 else 2**10)  # exp(-depth) is below the rounding error
        if isinstance(op, FakeQuant):
            return get_qat_range(op)
        if op.clamp_range or op.scale_constraint is ScaleConstraint.SELECTS_INPUT:
            return self.required.get(user, Range()) if not isinstance(op, TopK) else Range()
        if isinstance(op, Softmax) and op.beta > 0 and user in self._statistics.min_top_logits:
            classes = node.shape[-1] if isinstance(node.shape[-1], int) else 1024
            return Range(self._statistics.min_top_logits[user] - (depth + math.log(classes)) / op.beta, math.inf)
        if name == ADD.name and user.inputs[0] is not user.inputs[1]:
            other, total = self.get_range(user.inputs[user.inputs[0] is node]), self.required[user]
            return _create_range(total.low - other.high, total.high - other.low)
        if name == MUL.name and (factor := user.inputs[0].scalar or user.inputs[1].scalar) and abs(factor) < 16:
            return Range(*sorted(end / factor for end in self.required[user]))
        # Without samples, these bounds would be mistaken for a measured range.
        if op.saturation and user in self._statistics.tensors:
            return Range(*op.saturation.get_bounds(depth))
        return Range()


def get_clamp_range(node: Node) -> Range:
    activation = node.op.activation if isinstance(node.op, Activated) else node.op
    return Range(*activation.clamp_range) if activation and activation.clamp_range else Range()


def _is_table_lookup(node: Node) -> bool:
    """Return whether `node` gathers from a constant table, whose rows the samples may not all cover."""
    return isinstance(node.op, Gather | GatherNd) and node.inputs[0].is_constant


def _create_range(low: float, high: float) -> Range:
    return Range() if math.isnan(low) or math.isnan(high) else Range(float(low), float(high))
