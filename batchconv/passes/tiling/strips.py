"""Computes a region of a graph in strips along one spatial axis, with bit-identical results.

A strip runs the region's own operators on a slice of the input that includes a halo. Windows keep their padding mode,
and the rows that see padding at an inner edge are discarded, so every row that is kept has its original operands.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from batchconv.builder import Builder
from batchconv.diagnostics import Origin
from batchconv.ir import Node
from batchconv.ir.dims import is_static, replace_axis
from batchconv.memory.tensors import get_stored_shape
from batchconv.ops.concatenation import Concat, Pad
from batchconv.ops.convolution import Convolution, Pool2D
from batchconv.ops.slicing import Slice
from batchconv.ops.windows import Padding, Window

_MAX_CONCATENATION_INPUTS = 10  # in TFLite Micro


class Rows(NamedTuple):
    """A half-open range of indices along the tiled axis."""

    start: int
    stop: int


def select_axis(node: Node) -> int:
    """Return the outermost spatial axis that is longer than 1, along which a slice needs no copy."""
    return 1 if node.shape[1] != 1 else 2


def list_tiled_operands(node: Node) -> list[int]:
    """Return the indices of the operands of which a strip reads only some rows; none if `node` cannot be tiled."""
    if node.rank != 4 or not node.op.pure or not all(is_static(x.shape) for x in (node, *node.inputs)):
        return []
    axis = select_axis(node)
    match node.op:
        case Convolution() | Pool2D():
            indices = [0]
        case Pad() if node.inputs[1].is_constant:
            indices = [0]
        case Concat(concatenation_axis) if concatenation_axis != axis:
            indices = list(range(len(node.inputs)))
        case op if op.elementwise:
            indices = [index for index, x in enumerate(node.inputs) if ((1,) * 4 + x.shape)[axis - 4] != 1]
        case _:
            return []
    operands = [node.inputs[index] for index in indices]
    return indices if node.shape[axis] != 1 and all(x.rank == 4 and not x.is_constant for x in operands) else []


def tile_region(b: Builder, region: Sequence[Node], strip_count: int, get_operand: Callable[[Node], Node]) -> Node:
    """Return the value of `region[-1]`, computed in `strip_count` strips.

    `region` is in topological order, and `get_operand` returns the replacement of a node outside it.
    """
    result, axis = region[-1], select_axis(region[-1])
    bounds = [get_stored_shape(result.type)[axis] * index // strip_count for index in range(strip_count + 1)]
    strips = [
        _StripEmitter(b, axis, index, get_operand).emit_strip(region, Rows(*rows))
        for index, rows in enumerate(itertools.pairwise(bounds))
    ]
    b.origin = Origin(f"{result.origin.name}/strips", result.origin.op)
    while len(strips) > _MAX_CONCATENATION_INPUTS:
        strips = [_concatenate_strips(b, x, axis) for x in itertools.batched(strips, _MAX_CONCATENATION_INPUTS)]
    b.origin = result.origin
    return _concatenate_strips(b, strips, axis)


def _concatenate_strips(b: Builder, strips: Sequence[Node], axis: int) -> Node:
    return strips[0] if len(strips) == 1 else b.create_node(Concat(axis), strips, Concat(axis).infer(*strips))


class _StripEmitter:
    def __init__(self, b: Builder, axis: int, index: int, get_operand: Callable[[Node], Node]) -> None:
        self._builder, self._axis, self._index, self._get_operand = b, axis, index, get_operand
        self._strips: dict[Node, tuple[Node, Rows]] = {}  # for a node of the region, its strip and the rows in that
        self._slices: dict[tuple[Node, Rows], Node] = {}

    def emit_strip(self, region: Sequence[Node], rows: Rows) -> Node:
        required_rows, mapped_rows = {region[-1]: rows}, {}
        for node in reversed(region):
            operand_rows, _ = mapped_rows[node] = _map_rows(node, self._axis, required_rows[node])
            for index in list_tiled_operands(node):
                other = required_rows.get(node.inputs[index], operand_rows)
                required_rows[node.inputs[index]] = Rows(
                    min(other.start, operand_rows.start), max(other.stop, operand_rows.stop)
                )
        for node in region:
            self._emit_node(node, *mapped_rows[node])
        return self._slice_rows(region[-1], rows)

    def _emit_node(self, node: Node, operand_rows: Rows, rows: Rows) -> None:
        b, axis, tiled_indices = self._builder, self._axis, list_tiled_operands(node)
        b.origin = Origin(f"{node.origin.name}/strip_{self._index}", node.origin.op)
        operands = [
            self._slice_rows(x, operand_rows) if index in tiled_indices else self._get_operand(x)
            for index, x in enumerate(node.inputs)
        ]
        if isinstance(node.op, Pad):
            paddings = _get_paddings(node)
            before = paddings[axis][0]
            amounts = [operand_rows.start + before - rows.start, rows.stop - operand_rows.stop - before]
            operands[1] = b.const(list({**paddings, axis: amounts}.values()), node.inputs[1].dtype)
        type = node.type.replace_shape(replace_axis(node.shape, axis, rows.stop - rows.start))
        self._strips[node] = b.create_node(node.op, operands, type), rows

    def _slice_rows(self, node: Node, rows: Rows) -> Node:
        b, axis = self._builder, self._axis
        shape = get_stored_shape(node.type)
        value, available = self._strips.get(node) or (self._get_operand(node), Rows(0, shape[axis]))
        if rows != available and (node, rows) not in self._slices:
            begin = [0] * 4
            begin[axis], shape[axis] = rows.start - available.start, rows.stop - rows.start
            type = node.type.replace_shape(tuple(shape))
            self._slices[node, rows] = b.create_node(Slice(), (value, b.ints(begin), b.ints(shape)), type)
        return self._slices.get((node, rows), value)


def _get_paddings(node: Node) -> Mapping[int, Sequence[int]]:
    return dict(enumerate(itertools.batched(node.inputs[1].require_ints("paddings"), 2)))


def _map_rows(node: Node, axis: int, rows: Rows) -> tuple[Rows, Rows]:
    """Return the operand rows that `rows` of `node` need, and the superset of `rows` that `node` computes from them."""
    match node.op:
        case Convolution():
            window = node.op.get_windows(node.inputs[1].shape)[axis - 1]
        case Pool2D():
            window = node.op.windows[axis - 1]
        case Pad():
            length, before = get_stored_shape(node.inputs[0].type)[axis], _get_paddings(node)[axis][0]
            start = min(max(rows.start - before, 0), length - 1)  # at least one row, even for a strip of only padding
            stop = max(min(rows.stop - before, length), start + 1)
            return Rows(start, stop), Rows(min(rows.start, start + before), max(rows.stop, stop + before))
        case _:
            return rows, rows
    return _map_window_rows(window, get_stored_shape(node.inputs[0].type)[axis], rows)


def _map_window_rows(window: Window, length: int, rows: Rows) -> tuple[Rows, Rows]:
    stride, (before, _) = window.stride, window.compute_padding(length)
    start, stop = max(rows.start * stride - before, 0), min((rows.stop - 1) * stride - before + window.extent, length)
    if window.padding is Padding.VALID:
        return Rows(start, stop), rows
    # Removing whole strides from each end leaves the implicit padding, and so the windows' positions, unchanged.
    start, stop = start - start % stride, stop + (length - stop) % stride
    return Rows(start, stop), Rows(start // stride, -(-stop // stride))
