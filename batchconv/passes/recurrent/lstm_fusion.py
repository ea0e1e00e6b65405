"""Replacing the loop of an LSTM layer by UNIDIRECTIONAL_SEQUENCE_LSTM."""

from collections.abc import Sequence

import numpy as np

from batchconv.builder import Builder, Pass
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Graph, Node, NoValue
from batchconv.ir.dims import is_static
from batchconv.ops import lstm
from batchconv.ops.concatenation import Pack
from batchconv.ops.control import While
from batchconv.ops.elementwise import ADD
from batchconv.ops.indexing import DynamicUpdateSlice
from batchconv.ops.shape import ReshapeLike, Transpose
from batchconv.ops.slicing import Gather
from batchconv.passes.canonicalize.rule_set import CANONICALIZE
from batchconv.passes.patterns import get_splat_value, match_scalar_operand
from batchconv.passes.recurrent.loop_analysis import count_iterations, list_inputs, list_outputs
from batchconv.passes.recurrent.lstm_cell import LstmCell, compute_affine_maps, match_lstm_cell
from batchconv.passes.recurrent.projections import sink_projections
from batchconv.passes.recurrent.traversal import report_declined_loop
from batchconv.passes.rewriter import create_builder


def fuse_lstm(b: Builder, node: Node, used_indices: Sequence[int], main_graph: Graph) -> dict[int, Node] | None:
    """Return the results of the WHILE `node` at `used_indices`, computed by a fused LSTM, or None."""
    if not isinstance(node.op, While):
        return None
    if b.target.has_arena and b.graph is not main_graph:
        report_declined_loop(b, node, "fused", f"{b.target.name} crashes on a fused LSTM outside the first subgraph")
        return None
    b = create_builder([CANONICALIZE], b.context)
    b.origin = node.origin
    try:
        results = _LstmLoop(b, sink_projections(b, node, used_indices, only_widening=False)).fuse(used_indices)
    except DiagnosticError as error:
        report_declined_loop(b, node, "fused", error.reason)
        return None
    b.remarks.record_applied(Pass.LOWER, fuse_lstm.__name__)
    return results


class _LstmLoop:
    """Each method raises `DiagnosticError` if the loop differs from what the fused operator computes."""

    def __init__(self, b: Builder, node: Node) -> None:
        assert isinstance(node.op, While)
        self._b, self._node, self._body = b, node, node.op.body
        self._inputs, self._outputs = list_inputs(self._body), list_outputs(self._body)
        if b.target.accelerator:
            raise DiagnosticError(f"the {b.target.accelerator} cannot reset the state of a fused LSTM")
        if (mode := b.context.options.quantize) not in (None, "int8"):
            raise DiagnosticError(f"the fused LSTM is float32 or int8, and quantize is {mode!r}")
        if not node.op.pure or (cell := match_lstm_cell(self._body)) is None:
            raise DiagnosticError("the body is not an unmasked LSTM cell with sigmoid gates and tanh activations")
        self._cell: LstmCell = cell

    def fuse(self, used_indices: Sequence[int]) -> dict[int, Node]:
        b, (sequence, rows) = self._b, self._find_input_sequence()
        operands = self._create_operands(sequence, rows)
        # A sequence that was transposed for the loop is transposed back, and the two transposes cancel.
        if isinstance(sequence.op, Transpose | ReshapeLike):
            outputs = b.move_axis(b.emit(lstm.SequenceLstm(), b.move_axis(sequence, 0, 1), *operands[1:]), 1, 0)
        else:
            outputs = b.emit(lstm.SequenceLstm(time_major=True), sequence, *operands[1:])
        b.target.check_node(operands[lstm.HIDDEN_STATE])
        return {index: self._compute_result(index, outputs) for index in used_indices}

    def _is_step_index(self, x: Node) -> bool:
        """Return whether the body's value `x` counts the iterations from 0."""
        if x not in self._inputs:
            return False
        index = self._inputs.index(x)
        return self._node.inputs[index].ints == (0,) and match_scalar_operand(self._outputs[index], ADD) == (x, 1)

    def _find_input_sequence(self) -> tuple[Node, list[Node]]:
        """Return the [steps, batch, features] sequence that the loop reads, and the body's reads of one step."""
        invariants = {x: initial for x, y, initial in zip(self._inputs, self._outputs, self._node.inputs) if x is y}
        reads = [x for x in self._body if x.op == Gather() and x.inputs[0] in invariants and not x.inputs[1].rank]
        sequences = {invariants[x.inputs[0]] for x in reads}
        if len(sequences) != 1 or not all(self._is_step_index(x.inputs[1]) for x in reads):
            raise DiagnosticError("the body does not read one step of one sequence in each iteration")
        (sequence,) = sequences
        hidden, cell = (self._inputs[index] for index in self._cell[:2])
        if not is_static((*sequence.shape, *hidden.shape)):
            raise DiagnosticError(f"the shape of the sequence ({sequence.type}) is not static; set input_shapes")
        if (
            sequence.rank != 3
            or hidden.rank != 2
            or {hidden.shape, cell.shape} != {(sequence.shape[1], hidden.shape[1])}
        ):
            raise DiagnosticError(f"the states ({hidden.type} and {cell.type}) do not have one row for each sample")
        assert is_static(sequence.shape)
        if 0 in sequence.shape or count_iterations(self._node, sequence.shape[0]) != sequence.shape[0]:
            raise DiagnosticError(f"the trip count is not the length of the sequence ({sequence.type})")
        return sequence, reads

    def _create_operands(self, sequence: Node, reads: Sequence[Node]) -> list[Node]:
        b, hidden = self._b, self._inputs[self._cell.hidden_index]
        feature_count, unit_count = sequence.shape[2], hidden.shape[1]
        assert isinstance(feature_count, int) and isinstance(unit_count, int)
        input_rows, hidden_rows = slice(0, feature_count), slice(feature_count, feature_count + unit_count)
        maps = compute_affine_maps(
            self._body, dict.fromkeys(reads, input_rows) | {hidden: hidden_rows}, self._cell.gates
        )
        if maps is None or any(matrix.shape[1] != unit_count for matrix in maps):
            raise DiagnosticError("the gates are not affine functions of only the input and the hidden state")
        operands = [sequence, *[b.emit(NoValue())] * (lstm.OPERAND_COUNT - 1)]
        groups = {lstm.INPUT_WEIGHTS: input_rows, lstm.RECURRENT_WEIGHTS: hidden_rows, lstm.BIASES: -1}
        for indices, rows in groups.items():
            for index, matrix in zip(indices, maps):
                operands[index] = b.const(np.ascontiguousarray(matrix[rows].T))  # type: ignore[call-overload]
        for operand_index, loop_index in zip((lstm.HIDDEN_STATE, lstm.CELL_STATE), self._cell[:2]):
            if get_splat_value(self._node.inputs[loop_index]) != 0:
                raise DiagnosticError("the initial state is not zero")
            operands[operand_index] = b.emit(lstm.InitialState(), b.const([[0]], hidden.dtype), b.shape_of(hidden))
        return operands

    def _compute_result(self, index: int, outputs: Node) -> Node:
        """Return the loop's result at `index`, given the hidden states `outputs` as [steps, batch, units]."""
        b, x, y = self._b, self._inputs[index], self._outputs[index]
        hidden, step_count = self._outputs[self._cell.hidden_index], outputs.shape[0]
        assert isinstance(step_count, int)
        if y is x:
            return self._node.inputs[index]
        if self._is_step_index(x):
            return b.const(np.full(x.shape, step_count, x.dtype))
        if isinstance(y.op, DynamicUpdateSlice) and y.inputs[0] is x:
            _, update, start = y.inputs
            is_hidden_row = _skip_reshape(update) is hidden and update.shape == (1, *hidden.shape)
            # The kernel clamps the other start indices to 0.
            is_at_step = isinstance(start.op, Pack) and self._is_step_index(start.inputs[0])
            if is_hidden_row and is_at_step and x.shape == outputs.shape:
                return outputs
            if update.shape == x.shape:  # a list of one element, which holds the last output
                y = update
        if _skip_reshape(y) is hidden and is_static(y.shape):
            return b.reshape(b.slice(outputs, [step_count - 1, 0, 0], [1, -1, -1]), y.shape)
        raise DiagnosticError("the model uses a loop result other than the hidden states, such as the cell state")


def _skip_reshape(node: Node) -> Node:
    return node.inputs[0] if isinstance(node.op, ReshapeLike) else node
