"""Fusing SpaceToBatch, a convolution and BatchToSpace, TensorFlow's form of a dilated convolution."""

from dataclasses import replace

from batchconv.builder import Builder
from batchconv.builder.shape_propagation import compute_static_difference
from batchconv.ir import Node
from batchconv.ir.dims import replace_axis
from batchconv.ops.blocks import BatchToSpace, SpaceToBatch
from batchconv.ops.convolution import Conv2D, DepthwiseConv2D
from batchconv.ops.shape import ReshapeLike
from batchconv.ops.windows import Padding
from batchconv.passes.rewriter import rewrite_rule


def _find_unit_axes(image: Node, sequence: Node) -> set[int]:
    """The spatial axes of length 1 that may have been added to `sequence` to make `image`."""
    return {axis for axis in (1, 2) if image.shape[axis] == 1 and replace_axis(image.shape, axis) == sequence.shape}


@rewrite_rule(BatchToSpace)
def identify_dilated_conv(b: Builder, node: Node) -> Node | None:
    """Earlier rules have already folded any bias, batch norm or activation into the convolution."""
    result, block, crops = node.inputs
    is_1d = node.rank == 3
    conv = result.inputs[0] if is_1d and isinstance(result.op, ReshapeLike) else result
    if not isinstance(op := conv.op, Conv2D | DepthwiseConv2D) or (op.strides, op.dilations) != ((1, 1), (1, 1)):
        return None
    image, weights, bias = conv.inputs
    if weights.type.quant:
        return None
    blocks = image.inputs[0] if is_1d and isinstance(image.op, ReshapeLike) else image
    if (
        not isinstance(blocks.op, SpaceToBatch)
        or blocks.rank != node.rank
        or max(b.use_counts[conv], b.use_counts[result]) > 1
    ):
        return None
    x, same_block, paddings = blocks.inputs
    if not (rates := block.ints) or rates != same_block.ints:
        return None
    margins = list(map(compute_static_difference, paddings.get_elements("paddings"), crops.get_elements("crops")))
    added = []
    if is_1d:
        if not (axes := _find_unit_axes(image, blocks) & _find_unit_axes(conv, result)):
            return None
        added = [min(axes)]
        rates, margins = ((1, *rates), [0, 0, *margins]) if added == [1] else ((*rates, 1), [*margins, 0, 0])
    implied = [
        rate * side for rate, window in zip(rates, op.get_windows(weights.shape)) for side in window.compute_padding(1)
    ]
    amounts = [-1 if margin is None else margin + extra for margin, extra in zip(margins, implied)]
    if min(amounts) < 0:
        return None
    padded = b.pad(b.expand_dims(x, *added), [(0, 0), amounts[:2], amounts[2:], (0, 0)])
    return b.squeeze(b.emit(replace(op, dilations=rates, padding=Padding.VALID), padded, weights, bias), *added)
