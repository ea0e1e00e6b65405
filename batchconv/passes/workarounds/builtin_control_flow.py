"""Workarounds for defects in LiteRT's built-in WHILE and IF kernels."""

from collections.abc import Sequence

from batchconv.builder import Builder
from batchconv.builder.outlining import create_subgraph
from batchconv.ir import Graph, Input, Node, TensorType
from batchconv.ir.types import I32
from batchconv.ops.control import Copy, If, While
from batchconv.ops.shape import Fill
from batchconv.passes.rewriter import rewrite_rule

_DYNAMIC_SHAPE_TYPE = TensorType(I32, (1,))


@rewrite_rule(While)
def copy_permuted_loop_variables(b: Builder, node: Node) -> Node | None:
    """WHILE overwrites its variables sequentially, so an input forwarded to another index is read after the write."""
    op = node.op
    assert isinstance(op, While)
    inputs, outputs = _list_inputs_and_outputs(op.body)
    moved = [isinstance(y.op, Input) and y is not x for x, y in zip(inputs, outputs)]
    if not any(moved):
        return None
    body = create_subgraph(inputs, [_copy(b, y) if move else y for y, move in zip(outputs, moved)])
    return b.create_node(While(op.condition, body), node.inputs, node.type)


@rewrite_rule(While)
def mark_loop_shapes_dynamic(b: Builder, node: Node) -> Node | None:
    """WHILE does not detect a first dimension that changes between 0 and 1."""
    op = node.op
    assert isinstance(op, While)
    inputs, outputs = _list_inputs_and_outputs(op.body)
    is_shape_invariant = all(x is y or (x.type.ranked and x.shape[:1] == y.shape[:1]) for x, y in zip(inputs, outputs))
    if is_shape_invariant or _is_dynamic(outputs):
        return None
    condition_inputs, condition_outputs = _list_inputs_and_outputs(op.condition)
    condition = create_subgraph([*condition_inputs, b.input(_DYNAMIC_SHAPE_TYPE)], condition_outputs)
    return _create_control_flow_node(b, While(condition, _add_dynamic_output(b, op.body)), [*node.inputs, b.ints([1])])


@rewrite_rule(If)
def copy_duplicate_branch_results(b: Builder, node: Node) -> Node | None:
    """IF aliases the buffer of each result to a branch tensor, and a tensor can alias only one buffer."""
    branches = []
    for branch in node.op.subgraphs:
        inputs, outputs = _list_inputs_and_outputs(branch)
        shared = [bool(y.inputs) and y in outputs[:i] for i, y in enumerate(outputs)]
        separate = [_copy(b, y) if share else y for y, share in zip(outputs, shared)]
        branches.append(create_subgraph(inputs, separate) if any(shared) else branch)
    return None if tuple(branches) == node.op.subgraphs else b.create_node(If(*branches), node.inputs, node.type)


@rewrite_rule(If)
def copy_prepared_results(b: Builder, node: Node) -> Node | None:
    """A result that depends only on shapes is computed during Prepare, before IF aliases its buffer, and is lost."""
    branches = node.op.subgraphs
    if _is_dynamic(_list_inputs_and_outputs(branches[0])[1]) or not any(map(_has_prepared_result, branches)):
        return None
    return _create_control_flow_node(
        b, If(*(_add_dynamic_output(b, branch) for branch in branches)), [*node.inputs, b.ints([1])]
    )


def _list_inputs_and_outputs(graph: Graph) -> tuple[list[Node], list[Node]]:
    return list(graph.inputs.values()), list(graph.outputs.values())


def _copy(b: Builder, x: Node) -> Node:
    return b.create_node(Copy(), [x, b.shape_of(x)], x.type)


def _has_prepared_result(graph: Graph) -> bool:
    prepared = set[Node]()
    for node in graph:
        from_shapes = node.inputs and all(x.is_constant or x in prepared for x in node.inputs)
        if from_shapes or node.op.reads_shape_only:
            prepared.add(node)
    return not prepared.isdisjoint(graph.outputs.values())


def _add_dynamic_output(b: Builder, graph: Graph) -> Graph:
    """Add to `graph` a value, [1], with a dynamic shape, which makes LiteRT use its general path that copies
    results.
    """
    inputs, outputs = _list_inputs_and_outputs(graph)
    shape_input = b.input(_DYNAMIC_SHAPE_TYPE)
    return create_subgraph(
        [*inputs, shape_input], [*outputs, b.create_node(Fill(), [shape_input, b.ints(1)], shape_input.type)]
    )


def _is_dynamic(outputs: Sequence[Node]) -> bool:
    return any(isinstance(y.op, Fill) and isinstance(y.inputs[0].op, Input) for y in outputs[-1:])


def _create_control_flow_node(b: Builder, op: While | If, operands: Sequence[Node]) -> Node:
    return b.create_node(op, operands, op.infer(*operands))
