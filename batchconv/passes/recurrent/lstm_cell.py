"""Recognizing an LSTM cell in a loop body, whatever the order, grouping and splitting of its weights."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from batchconv.ir import GetResult, Graph, Node
from batchconv.ir.types import F32
from batchconv.ops.concatenation import Concat
from batchconv.ops.elementwise import ADD, LOGISTIC, MUL, SUB, TANH
from batchconv.ops.linear import FullyConnected
from batchconv.ops.slicing import Slice, Split, SplitV, StridedSlice
from batchconv.passes.patterns import iterate_operand_orders
from batchconv.passes.recurrent.loop_analysis import list_inputs, list_outputs
from batchconv.passes.rewriter import is_quantized
from gpu_kernels import HostArray


class LstmCell(NamedTuple):
    hidden_index: int  # among the loop's values
    cell_index: int
    gates: tuple[Node, ...]  # before their activations, in the order input, forget, cell, output


def match_lstm_cell(body: Graph) -> LstmCell | None:
    """Match `c = sigmoid(f) * c + sigmoid(i) * tanh(g)` and `h = sigmoid(o) * tanh(c)` among the outputs of `body`."""
    inputs, outputs = list_inputs(body), list_outputs(body)
    for hidden_index, hidden in enumerate(outputs):
        for output_gate, activated_cell in _match_gated_product(hidden):
            if activated_cell.op != TANH or (cell := activated_cell.inputs[0]).op != ADD or cell not in outputs:
                continue
            cell_index = outputs.index(cell)
            for retained, added in iterate_operand_orders(cell):
                for forget_gate, old_cell in _match_gated_product(retained):
                    for input_gate, candidate in _match_gated_product(added):
                        if old_cell is inputs[cell_index] and candidate.op == TANH:
                            gates = (input_gate, forget_gate, candidate.inputs[0], output_gate)
                            return LstmCell(hidden_index, cell_index, gates)
    return None


def _match_gated_product(node: Node) -> Iterator[tuple[Node, Node]]:
    """Yield `(gate, x)` if `node` is `sigmoid(gate) * x`."""
    if node.op == MUL and node.dtype == F32:
        yield from ((gate.inputs[0], x) for gate, x in iterate_operand_orders(node) if gate.op == LOGISTIC)


def compute_affine_maps(
    body: Graph, variables: Mapping[Node, slice], targets: Sequence[Node]
) -> list[HostArray] | None:
    """Return for each of `targets` the matrix `m` such that each of its rows is `[*variables, 1] @ m`.

    `variables` maps [batch, width] tensors to their rows in `m`. Return None if a target is no such function of them.
    """
    row_count = max(rows.stop for rows in variables.values()) + 1
    maps: dict[Node, HostArray] = {
        node: np.eye(row_count, rows.stop - rows.start, -rows.start, F32) for node, rows in variables.items()
    }
    batch_size = next(iter(variables)).shape[0]
    for node in body:
        is_row_batch = node.dtype == F32 and node.rank == 2 and node.shape[0] == batch_size and not is_quantized(node)
        if is_row_batch and node.inputs and node not in maps and (matrix := _propagate_map(node, maps)) is not None:
            maps[node] = matrix
    if not all(target in maps and np.isfinite(maps[target]).all() for target in targets):
        return None
    return [maps[target] for target in targets]


def _propagate_map(node: Node, maps: Mapping[Node, HostArray]) -> HostArray | None:
    producer = node.producer
    op, operands = producer.op, producer.inputs
    variables = [x for x in operands if x in maps]
    if not variables or not all(x in maps or x.is_constant for x in operands) or getattr(op, "activation", None):
        return None
    matrix = maps[variables[0]]
    arrays: list[HostArray] = [maps[x] if x in maps else np.asarray(x.value) for x in operands]
    is_bias_row = np.arange(len(matrix))[:, None] == len(matrix) - 1
    if isinstance(op, FullyConnected) and variables == [operands[0]] and matrix.shape[1] == operands[1].shape[1]:
        return np.asarray(matrix @ arrays[1].T + is_bias_row * arrays[2], F32)
    if op in (ADD, SUB, MUL):
        if any(x.is_constant and x.rank == 2 and x.shape[0] != 1 for x in operands):
            return None
        if op == MUL:
            return np.asarray(arrays[0] * arrays[1], F32) if len(variables) == 1 else None
        return np.asarray(
            op.evaluate(np, *(y if x in maps else is_bias_row * y for x, y in zip(operands, arrays))), F32
        )
    if isinstance(op, Concat):
        return np.concatenate(arrays, 1) if op.axis == 1 and len(variables) == len(operands) else None
    if isinstance(op, Split | SplitV | Slice | StridedSlice):
        # The op selects columns if its result for a tensor of flat indices has the same columns in every row.
        batch_size, width = variables[0].shape[0], matrix.shape[1]
        assert isinstance(batch_size, int)
        indices = np.arange(batch_size * width).reshape(batch_size, width)
        selected = op.evaluate(np, *(indices if x in maps else y for x, y in zip(operands, arrays)))
        selected = selected[node.op.index] if isinstance(node.op, GetResult) else selected
        columns = selected[0] % width
        return matrix[:, columns] if np.array_equal(selected, indices[:, columns]) else None
    return None
