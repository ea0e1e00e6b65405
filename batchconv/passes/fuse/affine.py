"""Folding scales, shifts and padding into convolutions and dense layers. This also folds batch normalization."""

import math
from dataclasses import replace

import numpy as np

from batchconv.builder import Builder, Pass
from batchconv.ir import Node, SymbolicDim
from batchconv.ir.dims import is_static
from batchconv.ir.types import F32
from batchconv.ops.concatenation import Pad
from batchconv.ops.convolution import Conv2D, Convolution, DepthwiseConv2D
from batchconv.ops.elementwise import ADD, DIV, MUL, NEG, SUB, Binary
from batchconv.ops.linear import BatchMatMul, FullyConnected, WeightedOp
from batchconv.ops.shape import Reshape, ReshapeLike, Transpose
from batchconv.ops.windows import Padding
from batchconv.passes.analysis.rounding_sensitivity import is_rounding_sensitive
from batchconv.passes.patterns import (
    apply_fused_activation,
    get_constant_shape,
    has_float_operands,
    is_broadcastable_to,
    match_constant_operand,
)
from batchconv.passes.rewriter import rewrite_rule
from batchconv.targets import xnnpack
from batchconv.targets.litert.kernels import MAX_FUSED_DENSE_RANK
from gpu_kernels import HostArray

_SCALING = (MUL.name, DIV.name)
# Products accumulate onto the bias, so a larger bias absorbs their low digits. The limit also excludes infinity.
_MAX_FOLDED_CONSTANT = 2.0**22
_MAX_COPIED_WEIGHTS = 1 << 20
_MAX_DISTANCE_TO_LAYER = 4
# After folding an input scale, the weights must still suit float16, and one int8 scale per filter.
_MAX_INPUT_SCALE, _MAX_INPUT_SCALE_RATIO = 256, 4
# Folding an input shift costs a pass over the weights, and loses precision in proportion to the shift.
_MAX_INPUT_SHIFT, _MAX_SHIFTED_WEIGHTS = 8, 1 << 16


def _get_channel_values(constant: Node, x: Node) -> HostArray | None:
    """Return the flat values of `constant`, if it is uniform or varies only along the channel axis of `x`."""
    if constant.constant_data is None or constant.shape[-1:] not in ((), (constant.constant_data.size,)):
        return None
    if not constant.constant_data.size or not is_broadcastable_to(constant, x):
        return None
    value = constant.value
    assert value is not None
    return value.reshape(-1)


def _is_foldable_layer(layer: Node) -> bool:
    """Return whether `layer` is a float layer with a constant bias and no activation."""
    op = layer.op
    if not isinstance(op, WeightedOp) or op.activation:
        return False
    return op.get_input_weights_bias(layer.inputs)[2].is_constant and has_float_operands(layer)


def _can_rescale(b: Builder, weights: Node) -> bool:
    """Rescaling copies shared `weights`, which is unprofitable above `_MAX_COPIED_WEIGHTS` elements."""
    return weights.constant_data is not None and (
        b.use_counts[weights] <= 1 or weights.constant_data.size <= _MAX_COPIED_WEIGHTS
    )


def _align_to_axis(b: Builder, constant: Node, values: HostArray, weights: Node, axis: int) -> Node:
    shape = [-1 if a == axis else 1 for a in range(weights.rank)]
    # CSE covers only emitted nodes, and shared weights with equal scales should stay shared.
    return b.reshape(constant, shape) if b.use_counts[weights] > 1 else b.const(values.reshape(shape))


def _is_exact(step: Binary, number: float, bias: Node) -> bool:
    return abs(math.frexp(number)[0]) == 0.5 if step.name in _SCALING else not np.any(bias.value)


def _fold_step(b: Builder, layer: Node, step: Binary, constant: Node) -> Node | None:
    """`step(layer, constant)` as a single layer."""
    op = layer.op
    assert isinstance(op, WeightedOp)
    if (values := _get_channel_values(constant, layer)) is None:
        return None
    if not np.abs(1 / values if step.name == DIV.name else values).max() <= _MAX_FOLDED_CONSTANT:
        return None
    if b.use_counts[layer] > 1:
        b.remarks.record_missed(Pass.FUSE, b.origin, f"the result of {layer.origin} has other uses")
        return None
    x, weights, bias = op.get_input_weights_bias(layer.inputs)
    if values.size == 1 and not _is_exact(step, values.item(), bias) and is_rounding_sensitive(b):
        return None  # an epsilon, or the divisor of a box filter; a batch norm has per-channel values
    if step.activation:
        op, step = replace(op, activation=step.activation), replace(step, activation=None)
    if step.name in _SCALING:
        if not _can_rescale(b, weights):
            return None
        weights = b.emit(step, weights, _align_to_axis(b, constant, values, weights, op.channel_axis))
    bias = b.emit(step, bias, constant if constant.rank < 2 else b.const(values))
    return b.emit(op, *op.replace_input_weights_bias(layer.inputs, x, weights, bias))


@rewrite_rule(ADD, SUB, MUL, DIV)
def fold_into_weights_and_bias(b: Builder, node: Node) -> Node | None:
    assert isinstance(node.op, Binary)
    if matched := match_constant_operand(node):
        return _fold_step(b, matched[0], node.op, matched[1]) if _is_foldable_layer(matched[0]) else None
    constant, layer = node.inputs
    if node.op.name != SUB.name or not _is_foldable_layer(layer) or _get_channel_values(constant, layer) is None:
        return None
    negated = _fold_step(b, layer, MUL, b.const(-1, F32))
    return negated and apply_fused_activation(b, b.add(negated, constant), node)


@rewrite_rule(NEG)
def fold_negation_into_layer(b: Builder, node: Node) -> Node | None:
    (layer,) = node.inputs
    return (
        _fold_step(b, layer, MUL, b.const(-1, F32)) if _is_foldable_layer(layer) and b.use_counts[layer] <= 1 else None
    )


def _fold_scale_upstream(b: Builder, x: Node, step: Binary, number: Node, max_depth: int) -> Node | None:
    """Fold `step(x, number)` into a layer at most `max_depth` reshapes, transposes or matrix products before `x`."""
    if b.use_counts[x] > 1 or not max_depth or not has_float_operands(x):
        return None
    if _is_foldable_layer(x):
        return _fold_step(b, x, step, number)
    for position in range(2 if isinstance(x.op, BatchMatMul) else isinstance(x.op, Reshape | Transpose)):
        if operand := _fold_scale_upstream(b, x.inputs[position], step, number, max_depth - 1):
            return b.emit(x.op, *x.inputs[:position], operand, *x.inputs[position + 1 :])
    return None


@rewrite_rule(MUL, DIV)
def fold_scale_through_matmul(b: Builder, node: Node) -> Node | None:
    """The scale of attention scores goes into the weights of the queries."""
    if not (matched := match_constant_operand(node)) or not isinstance(matched[0].op, BatchMatMul) or matched[1].rank:
        return None
    step = MUL if node.op.name == MUL.name else DIV
    scaled = _fold_scale_upstream(b, matched[0], step, matched[1], _MAX_DISTANCE_TO_LAYER)
    return scaled and apply_fused_activation(b, scaled, node)


@rewrite_rule(Conv2D, DepthwiseConv2D, FullyConnected)
def fold_into_following_layer(b: Builder, node: Node) -> Node | None:
    operand, weights, bias = node.inputs
    step, op = operand.op, node.op
    if not isinstance(step, Binary) or step.activation or node.dtype != F32 or b.use_counts[operand] > 1:
        return None
    if not (matched := match_constant_operand(operand)) or not _can_rescale(b, weights) or not matched[0].rank:
        return None
    x, constant = matched
    if x.shape[-1] != weights.shape[-1] or (values := _get_channel_values(constant, x)) is None:
        return None
    magnitudes = np.abs(values)
    if step.name in _SCALING:
        min_magnitude, max_magnitude = magnitudes.min(), magnitudes.max()
        if min_magnitude >= 1 / _MAX_INPUT_SCALE and max_magnitude <= min(
            _MAX_INPUT_SCALE, min_magnitude * _MAX_INPUT_SCALE_RATIO
        ):
            return b.emit(
                op, x, b.emit(step, weights, _align_to_axis(b, constant, values, weights, weights.rank - 1)), bias
            )
    elif step.name in (ADD.name, SUB.name) and bias.is_constant and magnitudes.max() <= _MAX_INPUT_SHIFT:
        # The zeros of SAME padding would not have been shifted.
        padded = isinstance(op, Convolution) and op.padding is Padding.SAME and weights.shape[1:3] != (1, 1)
        assert weights.constant_data is not None and isinstance(op, WeightedOp)
        if not padded and weights.constant_data.size <= _MAX_SHIFTED_WEIGHTS:
            others = tuple(axis for axis in range(weights.rank) if axis != op.channel_axis)
            shift = (weights.value * values).sum(others, np.float64)
            return b.emit(op, x, weights, b.emit(step, bias, b.const(shift, F32)))
    return None


@rewrite_rule(Conv2D, DepthwiseConv2D)
def fold_padding(b: Builder, node: Node) -> Node | None:
    match node:
        case Node(Convolution(padding=Padding.VALID) as op, [Node(Pad() as pad, [x, paddings]), weights, bias]):
            if type(pad) is Pad and (op.strides == (1, 1) or is_static(x.shape[1:3])):
                same = replace(op, padding=Padding.SAME)
                lengths = [1 if isinstance(dim, SymbolicDim) else dim for dim in x.shape[1:3]]  # any, at stride 1
                rows, columns = (
                    window.compute_padding(n) for window, n in zip(same.get_windows(weights.shape), lengths)
                )
                if paddings.ints == (0, 0, *rows, *columns, 0, 0):
                    return b.emit(same, x, weights, bias)
    return None


@rewrite_rule(Conv2D)
def convert_pure_conv_to_depthwise(b: Builder, node: Node) -> Node | None:
    """Applies if each filter reads one channel: the input has one channel, or each group does."""
    (x, weights, bias), op = node.inputs, node.op
    if weights.shape[3] != 1 or not weights.is_constant or not isinstance(channels := x.shape[3], int):
        return None
    assert isinstance(op, Conv2D) and is_static(weights.shape)
    depthwise = DepthwiseConv2D(
        op.strides, op.dilations, op.padding, weights.shape[0] // channels, activation=op.activation
    )
    return b.emit(depthwise, x, b.transpose(weights, (3, 1, 2, 0)), bias)


@rewrite_rule(FullyConnected)
def flatten_in_fully_connected(b: Builder, node: Node) -> Node | None:
    match node:
        case Node(FullyConnected(keep_dims=False), [Node(ReshapeLike(), [x, *_]), weights, bias]):
            if 1 < x.rank <= xnnpack.MAX_RANK and x.shape[-1] == weights.shape[1] and is_static(x.shape):
                return b.emit(node.op, x, weights, bias) if weights.is_constant else None
    return None


@rewrite_rule(Reshape)
def fuse_reshapes_around_fully_connected(b: Builder, node: Node) -> Node | None:
    """Tensordot flattens its input to a matrix and restores the result's shape. The builtin needs neither."""
    layer = node.inputs[0]
    if not isinstance(op := layer.op, FullyConnected) or node.rank < 2 or b.use_counts[layer] > 1:
        return None
    rows, weights, bias = layer.inputs
    if node.shape[-1] != layer.shape[-1] or not has_float_operands(layer):
        return None
    shape, is_reshaped = (*node.shape[:-1], weights.shape[1]), isinstance(rows.op, ReshapeLike)
    if is_reshaped and rows.inputs[0].shape == shape:
        rows = rows.inputs[0]
    elif (
        is_reshaped
        and b.use_counts[rows] <= 1
        and node.rank <= MAX_FUSED_DENSE_RANK
        and (dims := get_constant_shape(shape))
    ):
        rows = b.reshape(rows, dims)
    elif is_reshaped and b.use_counts[rows] <= 1 and shape == node.shape:
        rows = b.reshape(rows, node.inputs[1])
    elif rows.shape != shape:
        return None
    return b.emit(replace(op, keep_dims=node.rank > 2), rows, weights, bias)
