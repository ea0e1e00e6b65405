"""Reversing, rolling and accumulating along an axis."""

import math
from collections.abc import Callable

from batchconv.builder import Builder
from batchconv.decompositions import special_functions
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.dims import normalize_axis
from batchconv.ops.elementwise import EQUAL, EXP, FLOOR_MOD, GREATER_EQUAL, LESS, LESS_EQUAL
from batchconv.ops.reduce import REDUCE_ANY, REDUCE_PROD, SUM
from batchconv.ops.sequence import Cumsum, ReverseSequence
from batchconv.readers.tensorflow.registry import importer


def _match_axis(b: Builder, axes: Node, axis: int, rank: int) -> Node:
    return b.binary(EQUAL, b.binary(FLOOR_MOD, b.flatten(axes), rank), axis)


@importer("ReverseV2")
def reverse_v2(b: Builder, x: Node, axes: Node) -> Node:
    if axes.ints is not None:
        return b.reverse(x, *axes.ints)
    for axis in range(x.rank):
        x = b.select(b.reduce(REDUCE_ANY, _match_axis(b, axes, axis, x.rank), [0]), b.reverse(x, axis), x)
    return x


@importer("Reverse")
def reverse_by_flags(b: Builder, x: Node, flags: Node) -> Node:
    if (value := flags.value) is not None:
        return b.reverse(x, *value.ravel().nonzero()[0].tolist())
    for axis in range(x.rank):
        x = b.select(b.index(flags, 0, axis), b.reverse(x, axis), x)
    return x


@importer("ReverseSequence")
def reverse_sequence(b: Builder, x: Node, lengths: Node, *, seq_dim: int, batch_dim: int = 0) -> Node:
    return b.emit(ReverseSequence(normalize_axis(seq_dim, x.rank), normalize_axis(batch_dim, x.rank)), x, lengths)


@importer("Roll")
def roll(b: Builder, x: Node, shifts: Node, axes: Node) -> Node:
    """Shifts along the same axis are summed."""
    rolled = range(x.rank) if axes.ints is None else sorted({normalize_axis(axis, x.rank) for axis in axes.ints})
    for axis in rolled:
        total = b.reduce(SUM, b.select(_match_axis(b, axes, axis, x.rank), b.flatten(shifts), 0), [0])
        length = b.get_dim(x, axis)
        shift = b.to_int32(b.emit(FLOOR_MOD, total, b.cast(b.maximum(b.to_scalar(length), 1), total.dtype)))
        if shift.scalar is None:
            x = b.gather(x, b.emit(FLOOR_MOD, b.sub(b.arange(length), shift), b.maximum(b.to_scalar(length), 1)), axis)
        elif shift.scalar:
            x = b.concat([b.narrow(x, axis, -shift.scalar), b.narrow(x, axis, None, -shift.scalar)], axis)
    return x


@importer("Cumsum")
def cumsum(b: Builder, x: Node, axis: Node, *, exclusive: bool = False, reverse: bool = False) -> Node:
    return b.emit(Cumsum(exclusive, reverse), x, b.to_int32(axis))


def _compute_prefix_scan(
    b: Builder,
    x: Node,
    axis: int,
    combine: Callable[[Node, Node], Node],
    identity: float,
    exclusive: bool,
    reverse: bool,
) -> Node:
    """Compute an inclusive or exclusive prefix scan along the static `axis`, doubling the offset in each step."""
    if not isinstance(length := x.shape[axis], int):
        raise DiagnosticError(
            f"axis {axis} of {x.type} must have a static length", "Specify the input's shape with --input-shape."
        )

    def shift_values(values: Node, offset: int) -> Node:
        retained = b.narrow(values, axis, offset) if reverse else b.narrow(values, axis, None, -offset)
        padding = (0, offset) if reverse else (offset, 0)
        return b.pad(retained, [padding if other == axis else (0, 0) for other in range(x.rank)], identity)

    totals = shift_values(x, 1) if exclusive and length else x
    for power in range(max(length - 1, 0).bit_length()):
        totals = combine(totals, shift_values(totals, 1 << power))
    return totals


@importer("Cumprod")
def cumprod(b: Builder, x: Node, axis: Node, *, exclusive: bool = False, reverse: bool = False) -> Node:
    scan_axis = normalize_axis(axis.require_int("axis"), x.rank)
    if isinstance(length := b.get_dim(x, scan_axis), int):
        return _compute_prefix_scan(b, x, scan_axis, b.mul, 1, exclusive, reverse)
    # The step count of a scan needs a static length, so each result is a product over a masked copy of the axis.
    steps = b.arange(length)
    factor, result = (b.expand_dims(steps, 1), steps) if reverse else (steps, b.expand_dims(steps, 1))
    mask = b.emit(LESS if exclusive else LESS_EQUAL, factor, result)
    copies = b.select(mask, b.expand_dims(b.move_axis(x, scan_axis, -1), -2), 1)
    return b.move_axis(b.reduce(REDUCE_PROD, copies, [x.rank]), -1, scan_axis)


@importer("CumulativeLogsumexp")
def cumulative_logsumexp(b: Builder, x: Node, axis: Node, *, exclusive: bool = False, reverse: bool = False) -> Node:
    def combine(left: Node, right: Node) -> Node:
        high, low = b.maximum(left, right), b.minimum(left, right)
        gap = b.select(b.emit(GREATER_EQUAL, low, high), 0, b.sub(low, high))  # inf - inf would be NaN
        return b.add(high, special_functions.log1p(b, b.emit(EXP, gap)))

    return _compute_prefix_scan(
        b, x, normalize_axis(axis.require_int("axis"), x.rank), combine, -math.inf, exclusive, reverse
    )
