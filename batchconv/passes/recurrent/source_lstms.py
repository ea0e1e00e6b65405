"""The fused LSTM operators of a .tflite source, which the reader keeps opaque: decoding and expanding them."""

from dataclasses import replace

import numpy as np

from batchconv.builder import Builder, Context, Pass, ReplacementHistory
from batchconv.decompositions.control_flow import scan
from batchconv.ir import GetResult, Graph, Node, NoValue
from batchconv.ir.dims import is_static
from batchconv.ir.quantized_arrays import dequantize_array
from batchconv.ir.types import F32
from batchconv.ops import lstm
from batchconv.ops.elementwise import LOGISTIC, TANH
from batchconv.ops.linear import FullyConnected
from batchconv.ops.opaque import After, Opaque, VariableTensor
from batchconv.ops.quantization import DEQUANTIZE, QUANTIZE
from batchconv.ops.slicing import Split
from batchconv.ops.state import AssignVariable, CallOnce, ReadVariable, VarHandle
from gpu_kernels import HostArray

_PARAMETERS = (lstm.INPUT_WEIGHTS, lstm.RECURRENT_WEIGHTS, lstm.BIASES)
_STATES = (lstm.HIDDEN_STATE, lstm.CELL_STATE)


def replace_source_lstms(graph: Graph, context: Context, lineage: ReplacementHistory, expands: bool) -> Graph:
    """Replace each opaque LSTM by a loop if `expands`, and otherwise by an op that the quantizer supports.

    State that persists between calls in the source also does in the result.
    """
    b, node_map, outputs = Builder(context), dict[Node, Node](), dict[Node, Node]()
    expander = _Expander(b)
    predecessors: dict[Node, list[Node]] = {}  # the control dependencies of each replaced operator
    for node in graph:
        b.origin, op = node.origin, node.op
        if isinstance(op, GetResult) and node.producer in outputs:
            node_map[node] = outputs[node.producer]
            continue
        arity = op.arity if isinstance(op, Opaque) else 0 if isinstance(op, After) else len(node.inputs)
        operands = [node_map[x] for x in node.inputs[:arity]]
        dependencies = [y for x in node.inputs[arity:] for y in predecessors.get(x, [node_map[x]])]
        inputs = (*operands, *dependencies)
        node_map[node] = node if inputs == node.inputs else b.create_node(op, inputs, node.type)
        if (decoded := _decode_lstm(graph, node)) and (expands or operands[0].dtype == F32):
            predecessors[node] = dependencies
            outputs[node] = expander.expand_lstm(decoded, operands, node) if expands else b.emit(decoded, *operands)
    if not outputs:
        return graph
    lineage.append(node_map)
    graph = graph.remap(node_map)
    effects = tuple(effect for effect in graph.effects if effect.inputs or not isinstance(effect.op, After))
    return expander.attach_variables(replace(graph, effects=effects))


def _decode_lstm(graph: Graph, node: Node) -> lstm.SequenceLstm | None:
    """Return the op of `node` if it is a float32 or integer LSTM with only the operands that `SequenceLstm` has."""
    op, operands = node.op, node.inputs
    if not isinstance(op, Opaque) or op.builtin.code != lstm.SequenceLstm.name or op.arity <= lstm.CELL_STATE:
        return None
    x, fields, parameter_indices = operands[0], op.builtin.fields, {index for group in _PARAMETERS for index in group}
    present_indices = {index for index in range(op.arity) if not isinstance(operands[index].op, NoValue)}
    if present_indices != {0, *parameter_indices, *_STATES} or op.arity != lstm.OPERAND_COUNT:
        return None
    if fields.get("fusedActivationFunction") != lstm.TANH_ACTIVATION or fields.get("diagonalRecurrentTensors"):
        return None
    parameters, states = [operands[index] for index in parameter_indices], [operands[index] for index in _STATES]
    if x.rank != 3 or not all(y.is_constant and bool(y.type.quant) == bool(x.type.quant) for y in parameters):
        return None
    if not all(graph.use_counts[y] == 1 and y.rank == 2 and is_static(y.shape) for y in states):
        return None
    if all(isinstance(y.op, VariableTensor) for y in states):
        return lstm.StatefulLstm(bool(fields["timeMajor"]), fields["cellClip"])
    initial_values = [y.inputs[0] for y in states if isinstance(y.op, lstm.InitialState)]
    if len(initial_values) == len(states) and not any(_get_real_value(y).any() for y in initial_values):
        return lstm.SequenceLstm(bool(fields["timeMajor"]), fields["cellClip"])
    return None


def _get_real_value(constant: Node) -> HostArray:
    return np.asarray(dequantize_array(np, constant.value, constant.type))


class _Expander:
    """Expands LSTMs into float32 loops, and their variable tensors into resource variables."""

    def __init__(self, b: Builder) -> None:
        self._b = b
        self._initializers: list[Node] = []
        self._assignments: list[Node] = []

    def expand_lstm(self, op: lstm.SequenceLstm, operands: list[Node], node: Node) -> Node:
        b, x = self._b, operands[0]
        if x.type.quant:
            x = b.create_node(DEQUANTIZE, [x], x.type._replace(dtype=F32, quant=None))
        input_weights, recurrent_weights, bias = (
            b.const(np.concatenate([_get_real_value(operands[index]) for index in group])) for group in _PARAMETERS
        )
        zero_bias = b.create_zero_bias(recurrent_weights, 0)

        def run_step(states: list[Node], items: list[Node]) -> tuple[list[Node], list[Node]]:
            hidden, cell = states
            total = b.add(items[0], b.emit(FullyConnected(), hidden, recurrent_weights, zero_bias))
            gates = b.emit_results(Split(4), b.ints(1), total)
            input_gate, forget_gate, output_gate = (b.emit(LOGISTIC, gates[index]) for index in (0, 1, 3))
            cell = b.add(b.mul(forget_gate, cell), b.mul(input_gate, b.emit(TANH, gates[2])))
            cell = b.clamp(cell, -op.cell_clip, op.cell_clip) if op.cell_clip > 0 else cell
            hidden = b.mul(output_gate, b.emit(TANH, cell))
            return [hidden, cell], [hidden]

        time_axis = int(not op.time_major)
        projections = b.move_axis(b.emit(FullyConnected(keep_dims=True), x, input_weights, bias), time_axis, 0)
        states = [b.const(np.zeros(operands[index].shape, F32)) for index in _STATES]
        if op.pure:
            _, (outputs,) = scan(b, run_step, states, [projections])
        else:
            names = [f"{node.origin.name}/{len(self._assignments) + index}" for index in range(len(states))]
            handles = [b.emit(VarHandle(name)) for name in names]
            self._initializers += [b.emit(AssignVariable(), *pair) for pair in zip(handles, states)]
            states = [b.emit(ReadVariable(zeros.type), handle) for handle, zeros in zip(handles, states)]
            states, (outputs,) = scan(b, run_step, states, [projections])
            self._assignments += [b.emit(AssignVariable(), *pair) for pair in zip(handles, states)]
        b.remarks.record_applied(Pass.LOWER, self.expand_lstm.__name__)
        outputs, (type,) = b.move_axis(outputs, 0, time_axis), node.type.results
        return b.create_node(QUANTIZE, [outputs], type.replace_shape(outputs.shape)) if type.quant else outputs

    def attach_variables(self, graph: Graph) -> Graph:
        if not self._initializers:
            return graph
        setup = self._b.emit(CallOnce(Graph({}, {}, tuple(self._initializers))))
        return replace(graph, effects=(*graph.effects, *self._assignments), setup=(*graph.setup, setup))
