"""Replacing a WHILE that has a constant trip count by one copy of its body for each iteration."""

from collections.abc import Sequence

from batchconv.builder import Builder, Pass
from batchconv.ir import Graph, Node, Op
from batchconv.ops.control import Copy, While
from batchconv.ops.indexing import DynamicUpdateSlice
from batchconv.ops.slicing import Gather
from batchconv.passes.recurrent.loop_analysis import (
    count_iterations,
    find_live_indices,
    list_inputs,
    list_outputs,
    select_loop_values,
)
from batchconv.passes.recurrent.traversal import report_declined_loop
from batchconv.passes.rewriter import is_quantized

MAX_UNROLLED_NODES = 20_000  # for each loop


def unroll_loop(b: Builder, node: Node, used_indices: Sequence[int]) -> dict[int, Node] | None:
    """Return the results of the WHILE `node` at `used_indices`, computed without a loop, or None."""
    if not isinstance(node.op, While):
        return None
    indices = find_live_indices(node.op, used_indices)
    body = select_loop_values(node.op, indices).body
    max_count = MAX_UNROLLED_NODES // max(sum(bool(x.inputs) for x in body.walk()), 1)
    if not node.op.pure:  # copies of a seeded random op would all return the same values
        reason = "the body has side effects or random ops"
    elif (count := count_iterations(node, max_count)) is None:
        reason = f"the trip count is not a constant of at most {max_count}"
    else:
        values, inliner = [node.inputs[index] for index in indices], _Inliner(b)
        for _ in range(count):
            values = inliner.inline_graph(body, values)
        b.origin = node.origin
        b.remarks.record_applied(Pass.LOWER, unroll_loop.__name__)
        return {index: _concatenate_updates(b, x) for index, x in zip(indices, values) if index in used_indices}
    report_declined_loop(b, node, "unrolled", reason)
    return None


class _Inliner:
    def __init__(self, b: Builder) -> None:
        self._b = b
        self._declared_nodes: dict[tuple[Node, tuple[Node, ...]], Node] = {}  # so that invariants are emitted once

    def inline_graph(self, graph: Graph, operands: Sequence[Node]) -> list[Node]:
        node_map = dict(zip(list_inputs(graph), operands, strict=True))
        for node in graph:
            if node not in node_map:
                self._b.origin = node.origin
                node_map[node] = self._emit_node(node, tuple(node_map[x] for x in node.inputs)) if node.inputs else node
        return [node_map[node] for node in list_outputs(graph)]

    def _emit_node(self, node: Node, inputs: tuple[Node, ...]) -> Node:
        b, op = self._b, node.op
        if isinstance(op, Copy):  # a workaround for WHILE
            return inputs[0]
        if isinstance(op, DynamicUpdateSlice) and inputs[0].type == inputs[1].type:  # a list of one element
            return inputs[1]
        if (row := _gather_by_slicing(b, op, inputs)) is not None:
            return row
        if not (op.has_declared_type or is_quantized(node)):
            return b.emit(op, *inputs)
        if (node, inputs) not in self._declared_nodes:
            self._declared_nodes[node, inputs] = b.create_node(op, inputs, node.type)
        return self._declared_nodes[node, inputs]


def _gather_by_slicing(b: Builder, op: Op, inputs: Sequence[Node]) -> Node | None:
    """Return a GATHER at one constant index as a SLICE, which every accelerator has."""
    if not isinstance(op, Gather) or op.batch_dims:
        return None
    x, index = inputs
    if x.is_constant or not x.type.ranked or index.rank or index.ints is None:
        return None
    axis = op.axis % x.rank
    if not isinstance(length := x.shape[axis], int) or not 0 <= index.ints[0] < length:
        return None
    return b.squeeze(_read_row(b, x, axis, index.ints[0]), axis)


def _match_row_update(node: Node) -> tuple[int, int] | None:
    """Return `(axis, index)` if `node` overwrites exactly the row at a constant index of one axis."""
    if not isinstance(node.op, DynamicUpdateSlice):
        return None
    x, row, start = node.inputs
    axes = [axis for axis in range(x.rank) if x.shape[axis] != row.shape[axis]]
    if start.ints is None or len(axes) != 1 or not isinstance(length := x.shape[axes[0]], int):
        return None
    # The kernel clamps the start index.
    return (axes[0], min(max(start.ints[axes[0]], 0), length - 1)) if row.shape[axes[0]] == 1 else None


def _collect_rows(x: Node, axis: int) -> tuple[Node, dict[int, Node]]:
    """Return the tensor at the start of the chain of row updates that ends at `x`, and the rows written to it."""
    rows: dict[int, Node] = {}
    while (update := _match_row_update(x)) and update[0] == axis:
        rows.setdefault(update[1], x.inputs[1])
        x = x.inputs[0]
    return x, rows


def _read_row(b: Builder, x: Node, axis: int, index: int) -> Node:
    x, rows = _collect_rows(x, axis)
    if index in rows:
        return rows[index]
    sizes = [1 if each == axis else size if isinstance(size, int) else -1 for each, size in enumerate(x.shape)]
    return b.slice(x, [index * (each == axis) for each in range(x.rank)], sizes)


def _concatenate_updates(b: Builder, x: Node) -> Node:
    """Return `x`, with a chain of row updates replaced by one CONCATENATION."""
    if (update := _match_row_update(x)) is None:
        return x
    axis, length = update[0], x.shape[update[0]]
    assert isinstance(length, int)
    initial, rows = _collect_rows(x, axis)
    return b.concat([rows.get(index) or _read_row(b, initial, axis, index) for index in range(length)], axis)
