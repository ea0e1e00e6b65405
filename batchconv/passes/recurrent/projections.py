"""Moving the input projection of a recurrent layer into its loop, so that the loop carries the narrower sequence."""

from collections.abc import Sequence

from batchconv.builder import Builder, Pass
from batchconv.builder.outlining import create_subgraph, inline
from batchconv.ir import GetResult, Graph, Node
from batchconv.ir.dims import is_static
from batchconv.ops.control import While
from batchconv.ops.linear import FullyConnected
from batchconv.ops.sequence import Reverse
from batchconv.ops.shape import Reshape, Transpose
from batchconv.ops.slicing import Gather
from batchconv.passes.patterns import get_constant_shape
from batchconv.passes.recurrent.loop_analysis import list_inputs, list_outputs
from batchconv.passes.rewriter import is_quantized


def sink_widening_projections(b: Builder, node: Node, used_indices: Sequence[int]) -> dict[int, Node] | None:
    """Return the results of the WHILE `node`, with each projection that widens its sequence inside the body."""
    if not isinstance(node.op, While) or (loop := sink_projections(b, node, used_indices, only_widening=True)) is node:
        return None
    b.remarks.record_applied(Pass.LOWER, sink_widening_projections.__name__)
    return {index: b.emit(GetResult(index), loop) for index in used_indices}


def sink_projections(b: Builder, node: Node, used_indices: Sequence[int], only_widening: bool) -> Node:
    """Return the WHILE `node` with GATHER(FULLY_CONNECTED(x), step) rewritten as FULLY_CONNECTED(GATHER(x, step)).

    The results at `used_indices` keep their values.
    """
    for index, sequence in enumerate(node.inputs):
        match = None if index in used_indices else _match_projection(sequence)
        if match is None or (row := _find_row_read(node, index)) is None:
            continue
        layer, moves = match
        if not only_widening or layer.inputs[1].shape[1] < layer.inputs[1].shape[0]:  # type: ignore[operator]
            node = _sink_projection(b, node, index, row, layer, moves)
    return node


def _match_projection(sequence: Node) -> tuple[Node, list[Node]] | None:
    """Return the dense layer that computes the rows of `sequence`, and the ops that then rearrange them, in order."""
    layer, moves = sequence, list[Node]()
    while _is_row_rearrangement(layer):
        moves.insert(0, layer)
        layer = layer.inputs[0]
    if not isinstance(layer.op, FullyConnected) or layer.op.activation or is_quantized(layer) or sequence.rank != 3:
        return None
    x, weights, bias = layer.inputs
    has_shapes = all(get_constant_shape(each.shape) is not None for each in (layer, *moves))
    return (layer, moves) if has_shapes and weights.is_constant and bias.is_constant and x.type.ranked else None


def _is_row_rearrangement(node: Node) -> bool:
    """Return whether `node` only rearranges the vectors along the last axis of its operand."""
    if not isinstance(node.op, Reshape | Transpose | Reverse) or not node.rank:
        return False
    x, argument = node.inputs
    if isinstance(node.op, Reshape):
        return is_static(node.shape[-1:]) and x.shape[-1:] == node.shape[-1:]
    if argument.ints is None:
        return False
    axes = [axis % x.rank for axis in argument.ints]
    return axes[-1] == x.rank - 1 if isinstance(node.op, Transpose) else x.rank - 1 not in axes


def _find_row_read(node: Node, index: int) -> Node | None:
    """Return the GATHER of one step, if that is the only use of the invariant at `index` of the WHILE `node`."""
    condition, body = node.op.subgraphs
    sequence = list_inputs(body)[index]
    if body.effects or condition.effects or condition.use_counts[list_inputs(condition)[index]]:
        return None
    if list_outputs(body)[index] is not sequence or body.use_counts[sequence] != 2:
        return None
    return next((x for x in body if x.op == Gather() and x.inputs[0] is sequence and not x.inputs[1].rank), None)


def _sink_projection(b: Builder, node: Node, index: int, row: Node, layer: Node, moves: Sequence[Node]) -> Node:
    x, weights, bias = layer.inputs

    def reshape_rows(x: Node, like: Node) -> Node:
        shape = get_constant_shape((*like.shape[:-1], weights.shape[1]))
        assert shape is not None
        return b.reshape(x, shape)

    x = reshape_rows(x, layer)
    for move in moves:
        x = reshape_rows(x, move) if isinstance(move.op, Reshape) else b.emit(move.op, x, move.inputs[1])
    condition, body = node.op.subgraphs
    condition_inputs, body_inputs = list_inputs(condition), list_inputs(body)
    old_sequence = body_inputs[index]
    type = old_sequence.type.replace_shape((*old_sequence.shape[:-1], weights.shape[1]))
    condition_inputs[index], body_inputs[index] = b.input(type), b.input(type)
    b.origin = layer.origin
    projection = b.emit(FullyConnected(), b.gather(body_inputs[index], row.inputs[1]), weights, bias)
    old_outputs = list_outputs(body)
    cut_body: Graph = create_subgraph([*list_inputs(body), row], old_outputs)
    outputs = inline(b, cut_body, [*body_inputs, projection])
    b.origin = node.origin
    loop = While(create_subgraph(condition_inputs, list_outputs(condition)), create_subgraph(body_inputs, outputs))
    return b.emit(loop, *node.inputs[:index], x, *node.inputs[index + 1 :])
