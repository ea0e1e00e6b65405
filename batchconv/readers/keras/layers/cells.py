"""Recurrent cells. Input projections are computed for all time steps at once, outside the loop."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from batchconv.builder import Size
from batchconv.decompositions.convolutions import convolve
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ops.slicing import Split
from batchconv.readers.keras.activations import apply_activation
from batchconv.readers.keras.call import Call
from batchconv.readers.keras.formulas import multiply_by_matrix
from batchconv.readers.keras.layers.convolution import get_kernel, parse_window
from batchconv.readers.keras.registry import append_optional_bias, flatten_structure, layer
from batchconv.readers.keras.structure import Layer

CELL_SETTINGS = "units use_bias unit_forget_bias dropout recurrent_dropout implementation"


class Cell(NamedTuple):
    prepare: Callable[[Node], Node]  # projects the input, with any leading axes
    step: Callable[[Node, Sequence[Node]], list[Node]]  # maps a projected input and the states to the next states
    widths: list[Size]  # the last axis of each state; the others are those of the prepared input
    output: int = 0  # index of the state that is the output


def build_cell(c: Call, weight_prefix: str = "cell/") -> Cell:
    """Build the cell of the layer in `c`. `weight_prefix` prefixes its weight names, and is empty for a cell layer."""
    b, config, kind = c.b, c.layer.config, c.layer.kind.removesuffix("Cell")
    c.reject_training(config.get("dropout") or config.get("recurrent_dropout"))
    if kind == "StackedRNNCells":
        return _stack_cells([build_inner_cell(c, inner) for inner in c.layer.children])
    is_convolutional = kind.startswith("ConvLSTM")
    kernel, recurrent = (
        get_kernel(c, weight_prefix + n) if is_convolutional else c.get_weight(weight_prefix + n)
        for n in ("kernel", "recurrent_kernel")
    )
    bias, hidden_bias = c.get_optional_weight(f"{weight_prefix}bias"), None
    if bias is not None and bias.rank == 2:
        bias, hidden_bias = b.index(bias, 0, 0), b.index(bias, 0, 1)
    units = b.get_dim(recurrent, -2)

    def prepare(x: Node) -> Node:
        if is_convolutional:
            window = parse_window(kernel, config["strides"], config["dilation_rate"], config["padding"])
            leading, image = b.get_dims(x)[: 1 - kernel.rank], b.get_dims(x)[1 - kernel.rank :]
            y = convolve(b, b.reshape(x, [b.multiply_sizes(leading), *image]), kernel, *window)
            y = b.add(y, bias) if bias else y
            return b.reshape(y, [*leading, *b.get_dims(y)[1:]])
        return b.add(multiply_by_matrix(b, x, kernel), bias) if bias else multiply_by_matrix(b, x, kernel)

    def apply_recurrent_kernel(h: Node) -> Node:
        y = (
            convolve(b, h, recurrent, *parse_window(recurrent, 1, 1, "same"))
            if is_convolutional
            else multiply_by_matrix(b, h, recurrent)
        )
        return b.add(y, hidden_bias) if hidden_bias else y

    def split(x: Node, count: int) -> list[Node]:
        return b.emit_results(Split(count), b.ints(x.rank - 1), x)

    def apply_cell_activation(x: Node) -> Node:
        return apply_activation(c, x, config["activation"])

    def apply_gate_activation(x: Node) -> Node:
        return apply_activation(c, x, config["recurrent_activation"])

    def run_simple_rnn_step(x: Node, states: Sequence[Node]) -> list[Node]:
        return [apply_cell_activation(b.add(x, apply_recurrent_kernel(states[0])))]

    def run_lstm_step(x: Node, states: Sequence[Node]) -> list[Node]:
        input_gate, forget_gate, candidate, output_gate = split(b.add(x, apply_recurrent_kernel(states[0])), 4)
        cell_state = b.add(
            b.mul(apply_gate_activation(forget_gate), states[1]),
            b.mul(apply_gate_activation(input_gate), apply_cell_activation(candidate)),
        )
        return [b.mul(apply_gate_activation(output_gate), apply_cell_activation(cell_state)), cell_state]

    def run_gru_step(x: Node, states: Sequence[Node]) -> list[Node]:
        (h,), (x_update, x_reset, x_new) = states, split(x, 3)
        if config.get("reset_after", False):  # files that predate the setting imply False
            h_update, h_reset, h_new = split(apply_recurrent_kernel(h), 3)
            h_new = b.mul(apply_gate_activation(b.add(x_reset, h_reset)), h_new)
        else:
            gate_width = b.multiply_sizes([2, units])
            h_update, h_reset = split(multiply_by_matrix(b, h, b.narrow(recurrent, 1, None, gate_width)), 2)
            h_new = multiply_by_matrix(
                b, b.mul(apply_gate_activation(b.add(x_reset, h_reset)), h), b.narrow(recurrent, 1, gate_width)
            )
        update = apply_gate_activation(b.add(x_update, h_update))
        return [b.add(b.mul(update, h), b.mul(b.sub(1, update), apply_cell_activation(b.add(x_new, h_new))))]

    step = run_lstm_step if "LSTM" in kind else run_gru_step if kind == "GRU" else run_simple_rnn_step
    return Cell(prepare, step, [units] * (2 if step is run_lstm_step else 1))


def build_inner_cell(c: Call, inner: Layer) -> Cell:
    c.walker.parse_settings(inner, kind := c.walker.get_layer_kind(inner))
    if kind.function is not single_step:
        raise DiagnosticError(f"the cell class {inner.kind} is not supported")
    return build_cell(replace(c, layer=inner), weight_prefix="")


def _stack_cells(cells: list[Cell]) -> Cell:
    def run_step(x: Node, states: Sequence[Node]) -> list[Node]:
        new_states: list[Node] = []
        for cell in cells:
            cell_states = cell.step(
                cell.prepare(x) if new_states else x, states[len(new_states) : len(new_states) + len(cell.widths)]
            )
            x, new_states = cell_states[cell.output], new_states + cell_states
        return new_states

    widths = [width for cell in cells for width in cell.widths]
    return Cell(cells[0].prepare, run_step, widths, len(widths) - len(cells[-1].widths) + cells[-1].output)


@layer("StackedRNNCells", ignores="cells")
@layer(
    "SimpleRNNCell",
    "GRUCell",
    "LSTMCell",
    weights=append_optional_bias("kernel", "recurrent_kernel"),
    ignores=f"{CELL_SETTINGS} activation recurrent_activation reset_after",
    floats=True,
)
def single_step(c: Call, x: Node, states: Any) -> list[Node]:
    cell = build_cell(c, weight_prefix="")
    new_states = cell.step(cell.prepare(x), flatten_structure(states))
    return [new_states[cell.output], *new_states]
