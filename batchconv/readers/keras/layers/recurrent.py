"""Recurrent layers, imported as one loop over time unless `unroll=True`."""

from collections.abc import Sequence
from typing import Any

from batchconv.builder import Builder
from batchconv.decompositions.control_flow import Step, scan
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.types import BOOL, F32
from batchconv.readers.keras.call import Call
from batchconv.readers.keras.formulas import expand_mask, is_channels_first
from batchconv.readers.keras.layers.cells import CELL_SETTINGS, build_cell, build_inner_cell
from batchconv.readers.keras.layers.convolution import SHAPE_SETTINGS
from batchconv.readers.keras.registry import (
    Tensor,
    append_optional_bias,
    expand_ranks,
    flatten_structure,
    layer,
    map_structure,
)

_WEIGHTS = append_optional_bias("cell/kernel", "cell/recurrent_kernel")
_MAX_UNROLLED_STEPS = 2000  # steps; a longer sequence stays a loop
_CELL_CONFIG_KEYS = f"{CELL_SETTINGS} activation recurrent_activation reset_after use_cudnn"


def _unroll_steps(
    b: Builder, step: Step, states: list[Node], sequences: Sequence[Node]
) -> tuple[list[Node], list[Node]]:
    outputs = []
    for index in range(int(sequences[0].shape[0])):  # type: ignore[arg-type]
        new_states, step_outputs = step(states, [b.index(x, 0, index) for x in sequences])
        states = list(new_states)
        outputs.append(step_outputs)
    return states, [b.stack(column) for column in zip(*outputs)]


@layer("RNN", ignores="cell", floats=True)
@layer("SimpleRNN", "GRU", "LSTM", weights=_WEIGHTS, ignores=_CELL_CONFIG_KEYS, floats=True)
@layer(
    *expand_ranks("ConvLSTM{}"),
    weights=_WEIGHTS,
    ignores=f"{_CELL_CONFIG_KEYS} {SHAPE_SETTINGS} strides padding dilation_rate",
    floats=True,
)
def recurrent(
    c: Call,
    sequences: Any,
    initial_state: Any = None,
    mask: Any = None,
    *,
    return_sequences: bool,
    return_state: bool = False,
    go_backwards: bool = False,
    stateful: bool = False,
    unroll: bool = False,
    time_major: bool = False,
    zero_output_for_mask: bool = False,
    data_format: str | None = None,
) -> list[Tensor]:
    b, channels_first, mask = c.b, is_channels_first(data_format), flatten_structure(mask)[0]
    x, *initial_states = flatten_structure(sequences)  # Keras 2 lists the initial state after the input
    initial_states = initial_states or [state for state in flatten_structure(initial_state) if state is not None]
    if x.rank < 3:
        raise DiagnosticError(f"the input must be a batch of sequences, of rank 3 or more; got {x.type}")
    if stateful and initial_states:
        raise DiagnosticError("stateful=True is not supported together with initial_state")
    cell = build_inner_cell(c, c.layer.get_sublayer("cell")) if c.layer.kind == "RNN" else build_cell(c)

    def to_time_major(x: Node) -> Node:
        x = x if time_major else b.move_axis(x, 1, 0)
        return b.reverse(x, 0) if go_backwards else x

    steps = [to_time_major(cell.prepare(b.move_axis(x, 2, -1) if channels_first else x))]
    shapes = [[*b.get_dims(steps[0])[1:-1], width] for width in cell.widths]
    states = [b.move_axis(state, 1, -1) if channels_first else state for state in initial_states]
    states = [b.cast(state, F32) for state in states] or [b.full(shape, 0, F32) for shape in shapes]
    if stateful:
        states = initial_states = c.walker.memory.read(c.layer, shapes)
    if len(states) != len(shapes):
        raise DiagnosticError(f"the cell has {len(shapes)} states, but initial_state has {len(states)}")
    # A masked step repeats the previous output, which equals the state unless the initial state is nonzero.
    tracks_output = mask is not None and (zero_output_for_mask or bool(initial_states))
    if mask is not None:
        steps.append(expand_mask(b, to_time_major(b.cast(mask, BOOL)), steps[0].rank))
    if tracks_output:
        states.append(b.full(shapes[cell.output], 0, F32))
    output = -1 if tracks_output else cell.output

    def run_step(old_states: list[Node], items: list[Node]) -> tuple[list[Node], list[Node]]:
        new_states = cell.step(items[0], old_states[: len(shapes)])
        if mask is not None:
            masked_output = [
                b.select(items[1], new_states[cell.output], 0 if zero_output_for_mask else old_states[-1])
            ] * tracks_output
            new_states = [
                b.select(items[1], after, before) for after, before in zip(new_states, old_states)
            ] + masked_output
        return new_states, [new_states[output]] * return_sequences

    unrolls = isinstance(length := steps[0].shape[0], int) and 0 < length <= (_MAX_UNROLLED_STEPS if unroll else 1)
    states, outputs = _unroll_steps(b, run_step, states, steps) if unrolls else scan(b, run_step, states, steps)
    if stateful:
        c.walker.memory.write(c.layer, states[: len(shapes)])
    results = [
        b.move_axis(state, -1, 1) if channels_first else state for state in (states[output], *states[: len(shapes)])
    ]
    if return_sequences:
        output_sequence = outputs[0] if time_major else b.move_axis(outputs[0], 0, 1)
        results[0] = b.move_axis(output_sequence, -1, 2) if channels_first else output_sequence
    output_mask = c.propagate_mask(flatten_structure(c.masks["sequences"])[0]) if return_sequences else None
    return [Tensor(results[0], output_mask), *map(Tensor, results[1:] if return_state else ())]


@layer("Bidirectional", ignores="layer backward_layer")
def bidirectional(
    c: Call, sequences: Any, initial_state: Any = None, mask: Any = None, *, merge_mode: str | None
) -> list[Tensor]:
    b, (x, *initial_states) = c.b, flatten_structure(sequences)
    initial_states = initial_states or [state for state in flatten_structure(initial_state) if state is not None]
    direction_outputs = []
    for attribute, states in (
        ("forward_layer", initial_states[: len(initial_states) // 2]),
        ("backward_layer", initial_states[len(initial_states) // 2 :]),
    ):
        inner = c.layer.get_sublayer(attribute)
        inner.config = {**inner.config, "zero_output_for_mask": inner.config["return_sequences"]}
        keywords = map_structure(
            lambda node: node and Tensor(node), {"initial_state": states or None, "mask": flatten_structure(mask)[0]}
        )
        direction_outputs.append([tensor.node for tensor in c.apply(inner, Tensor(x), **keywords)])
    (forward, *forward_states), (backward, *backward_states) = direction_outputs
    output_mask = None
    if inner.config["return_sequences"]:
        backward, output_mask = (
            b.reverse(backward, 0 if inner.config.get("time_major") else 1),
            c.propagate_mask(flatten_structure(c.masks["sequences"])[0]),
        )
    match merge_mode:
        case "concat":
            merged = [b.concat([forward, backward], -1)]
        case "sum":
            merged = [b.add(forward, backward)]
        case "ave":
            merged = [b.mul(b.add(forward, backward), 0.5)]
        case "mul":
            merged = [b.mul(forward, backward)]
        case None:
            merged = [forward, backward]
        case _:
            raise DiagnosticError(f"the merge mode {merge_mode!r} is unknown")
    return [*(Tensor(y, output_mask) for y in merged), *map(Tensor, forward_states + backward_states)]
