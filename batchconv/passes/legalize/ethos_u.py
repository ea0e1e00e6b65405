"""Rewriting float ops whose quantized form an Ethos-U NPU would leave to the CPU."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from batchconv.builder import Builder, Context, Pass
from batchconv.diagnostics import ConversionError, Origin, Problem
from batchconv.ir import Model, Node
from batchconv.ir.dims import is_static
from batchconv.ir.types import BOOL, F32, I8
from batchconv.ops.blocks import DepthToSpace, SpaceToDepth
from batchconv.ops.concatenation import Pad
from batchconv.ops.convolution import AveragePool2D, Conv2D, Convolution, DepthwiseConv2D
from batchconv.ops.elementwise import DIV, NOT_EQUAL, RSQRT, SQRT, SQUARED_DIFFERENCE, Cast, Select
from batchconv.ops.linear import FullyConnected
from batchconv.ops.reduce import MEAN
from batchconv.ops.resize import Resize, ResizeBilinear, ResizeNearestNeighbor
from batchconv.ops.windows import Padding
from batchconv.options import Options
from batchconv.passes.patterns import apply_fused_activation
from batchconv.passes.rewriter import RuleSet, rewrite_rule
from batchconv.targets.ethos_u import MAX_U55_STRIDE
from batchconv.targets.stubs import create_quantized_stub

_MAX_RESIZE_MATRIX_SIZE = 1 << 16  # bytes of flash for each axis


def require_integer_model(model: Model, options: Options) -> None:
    """Raise `ConversionError` if `model` has floats, and neither the source nor `options` quantize it."""
    nodes = list(model.walk())
    if options.quantize or any(x.type.quant and not x.is_constant for x in nodes) or all(x.dtype != F32 for x in nodes):
        return
    reason = f"target={options.target!r} requires an integer model, as the NPU has no floats; got quantize=None"
    hint = "Pass --quantize int8 with --calibration, or --target micro to run floats on the CPU."
    raise ConversionError([Problem(Origin("quantize", "option"), reason, hint)])


def _is_bool_array(node: Node) -> bool:
    return node.dtype == BOOL and node.rank > 0 and not node.is_constant


def check_bool_arrays(model: Model, context: Context) -> None:
    """Raise `ConversionError` for each node that introduces a run-time bool tensor of rank 1 or more."""
    reason = f"Vela cannot compile a run-time bool tensor of rank 1 or more for {context.options.accelerator}"
    hint = "Use --accelerator ethos-u85-256, or exclude the tensor with --inputs, --outputs or --constant."
    problems = [
        Problem(node.origin, f"{reason}; got {node.type}", hint)
        for node in model.walk()
        if _is_bool_array(node) and not any(map(_is_bool_array, node.inputs))
    ]
    if problems:
        raise ConversionError(problems)


def _needs_lowering(b: Builder, node: Node) -> bool:
    """Return whether the float `node` has static shapes, and would run on the CPU in int8."""
    if node.dtype != F32 or not is_static((*node.shape, *node.inputs[0].shape)):
        return False
    return not b.target.is_native(create_quantized_stub(node, I8))


def _get_shape(node: Node) -> list[int]:
    return [dim for dim in node.shape if isinstance(dim, int)]


@rewrite_rule(DepthToSpace, SpaceToDepth)
def transpose_depth_blocks(b: Builder, node: Node) -> Node | None:
    """Rewrite DEPTH_TO_SPACE and SPACE_TO_DEPTH as RESHAPE, TRANSPOSE and RESHAPE."""
    assert isinstance(node.op, DepthToSpace | SpaceToDepth)
    if not _needs_lowering(b, node):
        return None
    (x,), block, is_to_space = node.inputs, node.op.block, isinstance(node.op, DepthToSpace)
    batch, height, width, channels = _get_shape(x if is_to_space else node)
    swapped_axes = (width, block) if is_to_space else (block, width)
    blocks = b.reshape(x, [batch * height, *swapped_axes, channels // block])
    return b.reshape(b.transpose(blocks, [0, 2, 1, 3]), _get_shape(node))


@rewrite_rule(SQUARED_DIFFERENCE)
def decompose_squared_difference(b: Builder, node: Node) -> Node | None:
    """Rewrite SQUARED_DIFFERENCE as SUB and MUL, which have the int16 kernels that the range of a square needs."""
    if node.dtype != F32:
        return None
    difference = b.sub(*node.inputs)
    return b.mul(difference, difference)


@rewrite_rule(DIV)
def multiply_by_rsqrt(b: Builder, node: Node) -> Node | None:
    """Rewrite x / SQRT(y) as x * RSQRT(y)."""
    x, divisor = node.inputs
    if node.dtype != F32 or divisor.op is not SQRT:
        return None
    root = b.emit(RSQRT, *divisor.inputs)
    return apply_fused_activation(b, root if x.scalar == 1 and root.shape == node.shape else b.mul(x, root), node)


@rewrite_rule(Cast)
def replace_mask_cast(b: Builder, node: Node) -> Node | None:
    """Rewrite a CAST between bool and float32 as SELECT_V2 or NOT_EQUAL, which can be quantized."""
    (x,) = node.inputs
    if {x.dtype, node.dtype} != {BOOL, F32} or not x.rank:
        return None
    result = b.binary(NOT_EQUAL, x, 0) if x.dtype == F32 else b.emit(Select(), x, b.const(1, F32), b.const(0, F32))
    return result if b.target.is_native(create_quantized_stub(result, I8)) else None


@rewrite_rule(AveragePool2D)
def replace_global_pool(b: Builder, node: Node) -> Node | None:
    """Rewrite a global pool as the MEAN that the quantizer would choose, so that the rule for MEAN applies."""
    assert isinstance(node.op, AveragePool2D)
    if node.dtype != F32 or node.op.activation or not node.op.is_global(node.inputs[0]):
        return None
    return b.reduce(MEAN, node.inputs[0], (1, 2), keep_dims=True)


@rewrite_rule(MEAN)
def reduce_mean_along_width(b: Builder, node: Node) -> Node | None:
    """Reshape a MEAN over adjacent axes to one over the width of a single image."""
    x, axes = node.inputs
    if not axes.ints or not _needs_lowering(b, node):
        return None
    shape, reduced = _get_shape(x), sorted({axis % x.rank for axis in axes.ints})
    start, stop = reduced[0], reduced[-1] + 1
    image_shape = [1, math.prod(shape[:start]), math.prod(shape[start:stop]), math.prod(shape[stop:])]
    if stop - start != len(reduced) or shape == image_shape:
        return None
    mean = b.reduce(MEAN, b.reshape(x, image_shape), [2], keep_dims=True)
    return None if _needs_lowering(b, mean) else b.reshape(mean, _get_shape(node))


def _pad_by_concatenation(b: Builder, x: Node, paddings: Iterable[Sequence[int]]) -> Node:
    """Pad `x` with zeros. Vela would merge a PAD into a convolution whose stride allows no padding, and then fail."""
    for axis, lengths in enumerate(paddings):
        shape = _get_shape(x)
        before, after = ([b.const(np.zeros([*shape[:axis], n, *shape[axis + 1 :]], F32))] if n else [] for n in lengths)
        x = b.concat([*before, x, *after], axis) if before or after else x
    return x


@rewrite_rule(Conv2D, DepthwiseConv2D)
def lower_large_strides(b: Builder, node: Node) -> Node | None:
    """Pad explicitly, and where the NPU still lacks the strides, subsample the result of smaller ones."""
    op, (x, weights, bias) = node.op, node.inputs
    assert isinstance(op, Convolution)
    padded_node = Node(replace(op, padding=Padding.SAME), node.inputs, node.type, node.origin)
    if max(op.strides) <= MAX_U55_STRIDE or not bias.is_constant or not _needs_lowering(b, padded_node):
        return None
    if op.padding is Padding.SAME:
        paddings = [w.compute_padding(n) for w, n in zip(op.get_windows(weights.shape), _get_shape(x)[1:3])]
        return b.emit(
            replace(op, padding=Padding.VALID), _pad_by_concatenation(b, x, [(0, 0), *paddings]), weights, bias
        )
    if not _needs_lowering(b, node):
        if x.op.name != Pad.name or (amounts := x.inputs[1].value) is None:
            return None
        return b.emit(op, _pad_by_concatenation(b, x.inputs[0], amounts.tolist()), weights, bias)
    strides = tuple(max(n for n in range(1, MAX_U55_STRIDE + 1) if stride % n == 0) for stride in op.strides)
    result = b.emit(replace(op, strides=strides), x, weights, bias)
    for axis, stride, divisor in zip((1, 2), op.strides, strides):
        result = b.narrow(result, axis, step=stride // divisor)
    return result


@rewrite_rule(ResizeBilinear, ResizeNearestNeighbor)
def resize_by_matrices(b: Builder, node: Node) -> Node | None:
    """Rewrite a resize as a FULLY_CONNECTED along each axis, whose weights interpolate."""
    op, x = node.op, node.inputs[0]
    assert isinstance(op, Resize)
    lengths = list(zip(_get_shape(x)[1:3], _get_shape(node)[1:3]))
    if not _needs_lowering(b, node) or max(map(math.prod, lengths)) > _MAX_RESIZE_MATRIX_SIZE:
        return None
    for axis, (old_length, new_length) in enumerate(lengths, 1):
        if old_length != new_length:
            identity = np.eye(old_length, dtype=F32).reshape(1, old_length, 1, old_length)
            weights = b.const(op.evaluate(np, identity, np.array([new_length, 1])).reshape(new_length, -1), F32)
            rows = b.move_axis(x, axis, 3)
            product = b.emit(
                FullyConnected(), b.reshape(rows, [-1, old_length]), weights, b.create_zero_bias(weights, 0)
            )
            x = b.move_axis(b.reshape(product, [*_get_shape(rows)[:3], new_length]), 3, axis)
    return x


# These run apart from canonicalization, which would undo some of them.
LOWER_FOR_ETHOS_U = RuleSet(
    Pass.LOWER,
    (
        transpose_depth_blocks,
        decompose_squared_difference,
        multiply_by_rsqrt,
        replace_mask_cast,
        replace_global_pool,
        reduce_mean_along_width,
        lower_large_strides,
        resize_by_matrices,
    ),
)
