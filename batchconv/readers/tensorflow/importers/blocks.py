"""Ops that move blocks between the spatial axes and the batch or channel axis."""

from collections.abc import Callable

from batchconv.builder import Builder, Size
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node, Op
from batchconv.ops.blocks import BatchToSpace, DepthToSpace, SpaceToBatch, SpaceToDepth
from batchconv.ops.elementwise import FLOOR_DIV
from batchconv.readers.tensorflow.importers.layout import is_channels_first
from batchconv.readers.tensorflow.registry import importer


@importer("SpaceToDepth")
def space_to_depth(b: Builder, x: Node, *, block_size: int, data_format: str = "NHWC") -> Node:
    return b.apply_channels_last(x, is_channels_first(data_format), lambda x: b.emit(SpaceToDepth(block_size), x))


@importer("DepthToSpace")
def depth_to_space(b: Builder, x: Node, *, block_size: int, data_format: str = "NHWC") -> Node:
    return b.apply_channels_last(x, is_channels_first(data_format), lambda x: b.emit(DepthToSpace(block_size), x))


def _apply_to_axes(b: Builder, op: Op, x: Node, axis: int, axis_count: int, block: Node, margins: Node) -> Node:
    """Apply `op` to `axis_count` axes from `axis`.

    Earlier axes are merged into the batch, later ones into the channels.
    """
    if axis == 1 and x.rank == axis_count + 2:
        return b.emit(op, x, block, margins)
    batch, *dims = b.get_dims(x)
    leading_dims, spatial, trailing_dims = (
        dims[: axis - 1],
        dims[axis - 1 : axis - 1 + axis_count],
        dims[axis - 1 + axis_count :],
    )
    y = b.emit(
        op,
        b.reshape(x, [b.multiply_sizes([batch, *leading_dims]), *spatial, b.multiply_sizes(trailing_dims)]),
        block,
        margins,
    )
    output_batch, *spatial, _ = b.get_dims(y)
    return b.reshape(
        y, [_divide_sizes(b, output_batch, b.multiply_sizes(leading_dims)), *leading_dims, *spatial, *trailing_dims]
    )


def _divide_sizes(b: Builder, dividend: Size, divisor: Size) -> Size:
    return dividend if divisor == 1 else b.emit(FLOOR_DIV, b.to_scalar(dividend), b.to_scalar(divisor))


def _apply_to_axis_pairs(
    b: Builder, op: Op, x: Node, block: Node, margins: Node, order: Callable[[range], range]
) -> Node:
    """Apply `op` to two spatial axes at a time, the builtins' maximum.

    Each application produces or consumes the slowest-varying factor of the batch axis.
    """
    axis_count = len(block.get_elements("block shape"))
    if not 0 < axis_count < x.rank:
        raise DiagnosticError(
            f"the block shape must have at least 1 element and fewer than the rank of input {x.type}; got {axis_count}"
        )
    for start in order(range(0, axis_count, 2)):
        stop = min(start + 2, axis_count)
        parts = [
            part if axis_count <= 2 else b.narrow(part, 0, start, stop)
            for part in (b.to_int32(block), b.to_int32(margins))
        ]
        x = _apply_to_axes(b, op, x, start + 1, stop - start, *parts)
    return x


@importer("SpaceToBatchND")
def space_to_batch_nd(b: Builder, x: Node, block: Node, paddings: Node) -> Node:
    return _apply_to_axis_pairs(b, SpaceToBatch(), x, block, paddings, lambda pairs: pairs[::-1])


@importer("BatchToSpaceND")
def batch_to_space_nd(b: Builder, x: Node, block: Node, crops: Node) -> Node:
    return _apply_to_axis_pairs(b, BatchToSpace(), x, block, crops, lambda pairs: pairs)


@importer("SpaceToBatch")
def space_to_batch(b: Builder, x: Node, paddings: Node, *, block_size: int) -> Node:
    return space_to_batch_nd(b, x, b.ints([block_size] * 2), paddings)


@importer("BatchToSpace")
def batch_to_space(b: Builder, x: Node, crops: Node, *, block_size: int) -> Node:
    return batch_to_space_nd(b, x, b.ints([block_size] * 2), crops)
