"""Merging a sharded embedding lookup, which TensorFlow implements with DynamicPartition and DynamicStitch."""

import itertools

import numpy as np

from batchconv.builder import Builder
from batchconv.ir import Node
from batchconv.ir.dims import is_static
from batchconv.ops.concatenation import Concat
from batchconv.ops.elementwise import EQUAL, FLOOR_DIV, FLOOR_MOD, MAXIMUM, Cast
from batchconv.ops.indexing import SparseToDense, Where
from batchconv.ops.shape import Range, ReshapeLike
from batchconv.ops.slicing import Gather
from batchconv.passes.patterns import match_scalar_operand
from batchconv.passes.rewriter import rewrite_rule

_GATHER_ROWS = Gather(0, 0)


def _skip_reshape(node: Node) -> Node:
    return node.inputs[0] if isinstance(node.op, ReshapeLike) else node


def _is_iota(node: Node) -> bool:
    """Return whether `node` is the sequence 0, 1, 2, ..."""
    if isinstance(node.op, Range):
        return (node.inputs[0].ints, node.inputs[2].ints) == ((0,), (1,))
    return node.rank == 1 and (numbers := node.ints) is not None and numbers == tuple(range(len(numbers)))


def _match_partition(parts: list[Node]) -> tuple[Node, Node] | None:
    """Return the data vector and its partition indices, if `parts` are the results of one DynamicPartition."""
    sources = set()
    for number, part in enumerate(parts):
        if (
            part.op != _GATHER_ROWS
            or part.rank != 1
            or not isinstance((where := _skip_reshape(part.inputs[1])).op, Where)
        ):
            return None
        mask = _skip_reshape(where.inputs[0])
        if where.shape[1] != 1 or not (compared := match_scalar_operand(mask, EQUAL)) or compared[1] != number:
            return None
        sources.add((part.inputs[0], compared[0]))
    return sources.pop() if len(sources) == 1 else None


def _has_all_shards(shards: Node, count: int) -> bool:
    """Return whether `count` covers every index in `shards`. Stitching a subset is not an embedding lookup."""
    shards = _skip_reshape(shards)
    shards = _skip_reshape(shards.inputs[0]) if isinstance(shards.op, Cast) else shards
    if shards.op == MAXIMUM:  # the "div" strategy, which takes the larger of two quotients
        return all(_skip_reshape(part).op == FLOOR_DIV for part in shards.inputs)
    remainder = match_scalar_operand(shards, FLOOR_MOD)
    return remainder is not None and remainder[1] == count


def _match_round_robin_ids(rows: Node, shards: Node, tables: list[Node]) -> Node | None:
    """Return the original ids, if they are assigned to `tables` round-robin, as in the "mod" strategy."""
    count, shards = len(tables), _skip_reshape(shards)
    remainder = match_scalar_operand(shards.inputs[0] if isinstance(shards.op, Cast) else shards, FLOOR_MOD)
    if remainder is None or remainder[1] != count or match_scalar_operand(_skip_reshape(rows), FLOOR_DIV) != remainder:
        return None
    lengths = [table.shape[0] for table in tables]
    assert is_static(lengths)
    is_round_robin = all(length == len(range(index, sum(lengths), count)) for index, length in enumerate(lengths))
    return remainder[0] if is_round_robin else None


@rewrite_rule(Gather)
def unpartition_embedding_lookup(b: Builder, node: Node) -> Node | None:
    looked_up, order = node.inputs
    if not isinstance(order.op, SparseToDense) or node.op != _GATHER_ROWS or looked_up.op != Concat(0):
        return None
    stitch_indices, parts = _skip_reshape(order.inputs[0]), looked_up.inputs
    if stitch_indices.op != Concat(0) or len(stitch_indices.inputs) != len(parts) or not _is_iota(order.inputs[2]):
        return None
    if not all(part.op == _GATHER_ROWS and part.inputs[0].is_constant for part in parts):
        return None
    ids, positions = _match_partition([part.inputs[1] for part in parts]), _match_partition(list(stitch_indices.inputs))
    if not ids or not positions or ids[1] is not positions[1] or not _is_iota(positions[0]):
        return None
    (rows, shards), tables = ids, [part.inputs[0] for part in parts]
    if not _has_all_shards(shards, len(parts)):
        return None
    lengths = [table.shape[0] for table in tables]
    row_shape = tables[0].shape[1:]
    assert is_static(lengths) and is_static(row_shape)
    if original_ids := _match_round_robin_ids(rows, shards, tables):
        merged_table = np.empty((sum(lengths), *row_shape), node.dtype)
        for index, table in enumerate(tables):
            merged_table[index :: len(tables)] = table.value
        return b.gather(b.const(merged_table), b.flatten(original_ids))
    starts = b.const([0, *itertools.accumulate(lengths[:-1])], rows.dtype)
    return b.gather(b.concat(tables), b.add(rows, b.gather(starts, b.flatten(shards))))
