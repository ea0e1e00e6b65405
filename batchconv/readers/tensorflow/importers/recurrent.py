"""Decompositions of TF1's fused LSTM and GRU cells."""

from typing import NamedTuple

from batchconv.builder import Builder
from batchconv.decompositions.control_flow import scan
from batchconv.ir import Node
from batchconv.ops.elementwise import LOGISTIC, TANH
from batchconv.ops.linear import BatchMatMul
from batchconv.ops.slicing import Split
from batchconv.readers.tensorflow.registry import importer

_LSTM_OUTPUTS = ("i", "cs", "f", "o", "ci", "co", "h")


class _Lstm(NamedTuple):
    weights: Node
    bias: Node
    peepholes: tuple[Node, Node, Node] | None  # input, forget and output gates
    order: str  # gate order in `weights`
    forget_bias: float
    cell_clip: float

    def run_step(self, b: Builder, x: Node, cell: Node, hidden: Node) -> list[Node]:
        gates = dict(
            zip(self.order, b.emit_results(Split(4), b.ints(1), _apply_dense(b, x, hidden, self.weights, self.bias)))
        )

        def compute_gate(value: Node, gate_index: int, cell_state: Node) -> Node:
            return b.emit(
                LOGISTIC, b.add(value, b.mul(cell_state, self.peepholes[gate_index])) if self.peepholes else value
            )

        input_gate, forget_gate = (
            compute_gate(gates["i"], 0, cell),
            compute_gate(b.add(gates["f"], self.forget_bias), 1, cell),
        )
        candidate = b.emit(TANH, gates["c"])
        cell = b.add(b.mul(candidate, input_gate), b.mul(cell, forget_gate))
        if self.cell_clip > 0:
            cell = b.clamp(cell, -self.cell_clip, self.cell_clip)
        output_gate, cell_activation = compute_gate(gates["o"], 2, cell), b.emit(TANH, cell)
        return [
            input_gate,
            cell,
            forget_gate,
            output_gate,
            candidate,
            cell_activation,
            b.mul(cell_activation, output_gate),
        ]

    def run_sequence(self, b: Builder, steps: Node, x: Node, cell: Node, hidden: Node) -> list[Node]:
        """Run the cell over the first `steps` time steps of `x`. The results of later time steps are zero."""

        def advance(state: list[Node], items: list[Node]) -> tuple[list[Node], list[Node]]:
            results = self.run_step(b, items[0], *state)
            return [results[1], results[-1]], results

        count = b.to_int32(steps)
        if count.get_elements("length")[0] == x.shape[0]:
            return scan(b, advance, [cell, hidden], [x])[1]
        results = scan(b, advance, [cell, hidden], [b.slice(x, [0, 0, 0], [count, -1, -1])])[1]
        return [b.pad(y, [(0, b.sub(b.to_scalar(b.get_dim(x, 0)), count)), (0, 0), (0, 0)]) for y in results]


def _apply_dense(b: Builder, x: Node, hidden: Node, weights: Node, bias: Node) -> Node:
    return b.add(b.emit(BatchMatMul(), b.concat([x, hidden], 1), weights), bias)


def _create_lstm(
    parameters: tuple[Node, ...], order: str, forget_bias: float, cell_clip: float, use_peephole: bool
) -> _Lstm:
    weights, input_peephole, forget_peephole, output_peephole, bias = parameters
    return _Lstm(
        weights,
        bias,
        (input_peephole, forget_peephole, output_peephole) if use_peephole else None,
        order,
        forget_bias,
        cell_clip,
    )


@importer("LSTMBlockCell", outputs=_LSTM_OUTPUTS)
def lstm_cell(
    b: Builder,
    x: Node,
    cell: Node,
    hidden: Node,
    *parameters: Node,
    forget_bias: float = 1,
    cell_clip: float = 3,
    use_peephole: bool = False,
) -> list[Node]:
    return _create_lstm(parameters, "icfo", forget_bias, cell_clip, use_peephole).run_step(b, x, cell, hidden)


@importer("BlockLSTM", outputs=_LSTM_OUTPUTS)
def lstm_block(
    b: Builder,
    steps: Node,
    x: Node,
    cell: Node,
    hidden: Node,
    *parameters: Node,
    forget_bias: float = 1,
    cell_clip: float = 3,
    use_peephole: bool = False,
) -> list[Node]:
    return _create_lstm(parameters, "icfo", forget_bias, cell_clip, use_peephole).run_sequence(
        b, steps, x, cell, hidden
    )


@importer("BlockLSTMV2", outputs=_LSTM_OUTPUTS)
def lstm_block_v2(
    b: Builder,
    steps: Node,
    x: Node,
    cell: Node,
    hidden: Node,
    *parameters: Node,
    cell_clip: float = 0,
    use_peephole: bool = False,
) -> list[Node]:
    return _create_lstm(parameters, "ifco", 0, cell_clip, use_peephole).run_sequence(b, steps, x, cell, hidden)


@importer("GRUBlockCell", outputs=("r", "u", "c", "h"))
def gru_cell(
    b: Builder, x: Node, hidden: Node, gate_weights: Node, weights: Node, gate_bias: Node, bias: Node
) -> list[Node]:
    reset, update = b.emit_results(
        Split(2), b.ints(1), b.emit(LOGISTIC, _apply_dense(b, x, hidden, gate_weights, gate_bias))
    )
    candidate = b.emit(TANH, _apply_dense(b, x, b.mul(hidden, reset), weights, bias))
    return [reset, update, candidate, b.add(b.mul(update, b.sub(hidden, candidate)), candidate)]
