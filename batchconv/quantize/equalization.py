"""Cross-layer equalization. A tensor has one scale, so its narrow-range channels get few quantization levels.

A layer can scale up such a channel and the next layers can divide by the same gain, provided that all ops between them
commute with scaling: ReLU, pooling, padding, sums. Channels that must share a gain form an equivalence class.
"""

from collections.abc import Callable

import numpy as np

from batchconv.builder import Builder
from batchconv.ir import Graph, Node, Op
from batchconv.ir.types import F32
from batchconv.ops.concatenation import Concat
from batchconv.ops.convolution import DepthwiseConv2D
from batchconv.ops.elementwise import ADD, MUL, PRELU, RELU_N1_TO_1, SUB, Activated
from batchconv.ops.linear import WeightedOp
from batchconv.ops.reduce import MEAN, REDUCE_MAX, SUM, Reduce
from batchconv.ops.shape import ReshapeLike
from batchconv.quantize.calibration import Statistics, TensorStatistics
from batchconv.quantize.graphs import UseMap, get_activation_operands, rebuild
from batchconv.quantize.weights import get_lazy_constant
from gpu_kernels import HostArray

# A channel's gain is its headroom to this power. The remainder is a margin for inputs unlike the samples.
_HEADROOM_EXPONENT = 0.6
_MAX_GAIN = 32
_MAX_HEADROOM_EXPONENT = 0.9
_BALANCING_ROUNDS = 8
_RELIABLE_VALUE_COUNT = 128  # of one channel
_FIXED_CLASS = 0  # the class of channels whose gain must be 1


def equalize(
    graph: Graph, statistics: Statistics, b: Builder, can_modify: Callable[[Node], bool], per_channel: bool
) -> tuple[Graph, Statistics]:
    """Return the equalized `graph`, and `statistics` rescaled to match it.

    Gains are never below 1 and never widen a tensor's range, so a RELU6 clips only what the range would anyway.
    """
    classes = _ChannelClasses(graph, statistics, can_modify)
    gains = classes.compute_gains(per_channel)

    def rewrite_node(node: Node, op: Op, inputs: tuple[Node, ...]) -> Node | None:
        if node not in classes.layers:
            return None
        assert isinstance(op, WeightedOp)
        input_gains, output_gains = gains.get(op.get_input_weights_bias(node.inputs)[0]), gains.get(node)
        if input_gains is None and output_gains is None:
            return None
        x, weights, bias = op.get_input_weights_bias(inputs)
        values, shift = weights.value, bias.value
        assert values is not None and shift is not None
        if input_gains is not None:
            values = values / np.repeat(input_gains, op.multiplier if isinstance(op, DepthwiseConv2D) else 1)
        if output_gains is not None:
            values, shift = (
                values * output_gains.reshape(-1, *[1] * (values.ndim - 1 - op.channel_axis)),
                shift * output_gains,
            )
        return b.create_node(op, op.replace_input_weights_bias(inputs, x, b.const(values), b.const(shift)), node.type)

    rebuilt: dict[Node, Node] = {}
    equalized = rebuild(graph, b, rewrite_node, rebuilt)
    scaled = Statistics(min_top_logits={rebuilt[node]: peak for node, peak in statistics.min_top_logits.items()})
    for node, observed in statistics.tensors.items():
        scaled.tensors[rebuilt[node]] = TensorStatistics(
            observed.min_max * gains.get(node, 1), observed.element_count, observed.observation_count
        )
        if isinstance(node.op, WeightedOp):
            x, weights, _ = node.op.get_input_weights_bias(node.inputs)
            if weights in statistics.patches:
                patches = statistics.patches[weights]
                scaled.patches[node.op.get_input_weights_bias(rebuilt[node].inputs)[1]] = (
                    patches * gains[x] if x in gains else patches
                )
    return equalized, scaled


class _ChannelClasses:
    def __init__(self, graph: Graph, statistics: Statistics, can_modify: Callable[[Node], bool]) -> None:
        self.layers: dict[Node, None] = {}
        self._tensors, self._can_modify, self._uses = statistics.tensors, can_modify, UseMap(graph)
        self._channels: dict[Node, HostArray] = {}  # each channel's ID in the union-find forest
        self._parents = [_FIXED_CLASS]
        for node in self._uses.nodes:
            if node.inputs and not node.op.reads_shape_only:
                scalable_operands = self._propagate_channels(node)
                for operand in node.inputs:
                    if operand not in scalable_operands:
                        self._freeze_channels(operand)
            if self._uses.is_graph_output(node):
                self._freeze_channels(node)

    def _propagate_channels(self, node: Node) -> list[Node]:
        """Assign IDs to the channels of `node`. Return the operands whose gains it propagates or compensates."""
        op, operands, channel_count = node.op, get_activation_operands(node), _get_channel_count(node)
        if node not in self._tensors or not channel_count or not operands or not all(map(_get_channel_count, operands)):
            return []
        if not self._can_modify(node) or not np.isfinite(self._tensors[node].min_max).all():
            return []
        if isinstance(op, Activated) and op.activation is RELU_N1_TO_1:
            return []
        x = operands[0]
        if isinstance(op, WeightedOp):
            return self._add_layer(node, op)
        if op.name in (ADD.name, SUB.name, Concat.name):
            if len(operands) < len(node.inputs):
                return []
            if isinstance(op, Concat) and op.axis == node.rank - 1:
                self._channels[node] = np.concatenate([self._get_channel_ids(operand) for operand in operands])
                return operands
            if any(_get_channel_count(operand) != channel_count for operand in operands):
                return []
            for operand in operands[1:]:
                self._merge_classes(self._get_channel_ids(x), self._get_channel_ids(operand))
        elif isinstance(op, ReshapeLike) and channel_count % _get_channel_count(x) == 0:
            self._channels[node] = np.tile(self._get_channel_ids(x), channel_count // _get_channel_count(x))
            return [x]
        elif isinstance(op, Reduce) and op.name in (MEAN.name, SUM.name, REDUCE_MAX.name):
            if (axes := node.inputs[1].ints) is None or any(axis in (-1, x.rank - 1) for axis in axes):
                return []
        elif op.name == MUL.name and len(operands) == 2 and x is not operands[1]:  # a gate
            operands = [x := operands[not self._get_channel_ids(x).any()]]
        elif not op.is_channelwise or len(operands) > 1 or (op.name == PRELU.name and x is not node.inputs[0]):
            return []
        if _get_channel_count(x) != channel_count:
            return []
        self._channels[node] = self._get_channel_ids(x)
        return operands

    def _add_layer(self, node: Node, op: WeightedOp) -> list[Node]:
        x, weights, bias = op.get_input_weights_bias(node.inputs)
        if not (weights.is_constant and bias.is_constant) or len(self._uses.users[weights]) > 1:
            return []
        if op.channel_axis and not isinstance(op, DepthwiseConv2D):
            return []
        self.layers[node] = None
        first = len(self._parents)
        self._parents += range(first, first + _get_channel_count(node))
        self._channels[node] = np.arange(first, len(self._parents))
        return [x] if isinstance(op, DepthwiseConv2D) or _get_channel_count(x) == weights.shape[-1] else []

    def _get_channel_ids(self, node: Node) -> HostArray:
        return self._channels[node] if node in self._channels else np.full(_get_channel_count(node), _FIXED_CLASS)

    def _freeze_channels(self, node: Node) -> None:
        if node in self._channels:
            self._merge_classes(self._channels[node], np.full(_get_channel_count(node), _FIXED_CLASS))

    def _merge_classes(self, first: HostArray, second: HostArray) -> None:
        for pair in zip(first.tolist(), second.tolist()):
            low, high = sorted(map(self._find_root, pair))
            self._parents[high] = low

    def _find_root(self, channel_id: int) -> int:
        parents = self._parents
        while parents[channel_id] != channel_id:
            parents[channel_id] = parents[parents[channel_id]]
            channel_id = parents[channel_id]
        return channel_id

    def compute_gains(self, per_channel: bool) -> dict[Node, HostArray]:
        roots = np.array(self._parents)
        while not np.array_equal(roots, roots[roots]):
            roots = roots[roots]
        members = {node: roots[channel_ids] for node, channel_ids in self._channels.items()}
        headroom, value_counts = np.full(len(roots), np.inf), np.zeros(len(roots))
        for node, classes in members.items():
            observed = self._tensors[node]
            np.minimum.at(headroom, classes, _compute_channel_headroom(observed.min_max))
            np.maximum.at(value_counts, classes, observed.element_count / len(classes))
        headroom[np.isinf(headroom)] = 1  # a channel that was always zero gives no estimate
        headroom **= np.minimum(value_counts / _RELIABLE_VALUE_COUNT, 1)  # few values give an unreliable estimate
        headroom[_FIXED_CLASS] = 1
        gains = np.minimum(headroom**_HEADROOM_EXPONENT, _MAX_GAIN)
        if not per_channel:
            gains = self._adjust_gains_for_weights(gains, headroom, members)
        gains = gains.astype(F32)
        return {node: gains[classes] for node, classes in members.items() if (gains[classes] != 1).any()}

    def _adjust_gains_for_weights(
        self, gains: HostArray, headroom: HostArray, members: dict[Node, HostArray]
    ) -> HostArray:
        """Adjust `gains` for per-tensor weights, where a gain trades the producer's precision against the
        consumer's.
        """
        links = []  # for each layer: its maximum absolute weight per pair of classes, and those classes
        for node in self.layers:
            assert isinstance(node.op, WeightedOp)
            x, weights, _ = node.op.get_input_weights_bias(node.inputs)
            weight_magnitudes, output_classes = np.abs(get_lazy_constant(weights).compute()), members[node]
            if isinstance(node.op, DepthwiseConv2D):
                input_classes = np.repeat(
                    members.get(x, np.full(_get_channel_count(x), _FIXED_CLASS)), node.op.multiplier
                )
                links.append((weight_magnitudes.max((0, 1, 2))[:, None], output_classes, input_classes[:, None]))
            else:
                input_classes = (
                    members[x]
                    if x in members and _get_channel_count(x) == weight_magnitudes.shape[-1]
                    else np.full(weight_magnitudes.shape[-1], _FIXED_CLASS)
                )
                links.append(
                    (
                        weight_magnitudes.reshape(len(output_classes), -1, len(input_classes)).max(1),
                        output_classes,
                        input_classes[None],
                    )
                )
        for _ in range(_BALANCING_ROUNDS):
            rows, columns = np.full(len(gains), 1e-6), np.full(len(gains), 1e-6)
            for weight_magnitudes, output_classes, input_classes in links:
                relative_weights = weight_magnitudes * gains[output_classes][:, None] / gains[input_classes]
                relative_weights /= max(relative_weights.max(), 1e-30)
                np.maximum.at(rows, output_classes, relative_weights.max(1))
                np.maximum.at(
                    columns,
                    input_classes.ravel(),
                    relative_weights.max(0) if len(input_classes) == 1 else relative_weights[:, 0],
                )
            step = (columns / np.sqrt(rows * gains / headroom)) ** 0.25
            gains = np.clip(gains * step, 1, np.minimum(headroom**_MAX_HEADROOM_EXPONENT, _MAX_GAIN))
        return gains


def _get_channel_count(node: Node) -> int:
    """Return the number of channels of `node`, or 0 if it is unknown."""
    return node.shape[-1] if node.rank and isinstance(node.shape[-1], int) else 0


def _compute_channel_headroom(min_max: HostArray) -> HostArray:
    """Return the factor by which each channel can grow within its tensor's range."""
    magnitudes = np.maximum(np.stack([-min_max[:, 0].min(0), min_max[:, 1].max(0)]), 0)
    headroom: HostArray = np.divide(
        magnitudes.max(1, keepdims=True), magnitudes, np.full_like(magnitudes, np.inf), where=magnitudes > 0
    ).min(0)
    return headroom
