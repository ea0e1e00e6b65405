"""The fused LSTM operator, without peepholes, projection, coupled gates or layer normalization."""

import math
from collections.abc import Sequence
from dataclasses import field
from typing import Any

from batchconv.ir import Builtin, ContextualOp, Cost, EvaluationContext, Node, Op, TensorType, frozen_op
from batchconv.ir.options_table import OptionsTable
from batchconv.ir.quantized_arrays import dequantize_array, quantize_array
from batchconv.ir.traits import ScaleConstraint
from batchconv.ops.elementwise import LOGISTIC
from gpu_kernels import Array, ArrayModule

# Operand indices. Each group has the gates in the order input, forget, cell, output. The other operands are absent.
OPERAND_COUNT = 24
INPUT_WEIGHTS, RECURRENT_WEIGHTS, BIASES = range(1, 5), range(5, 9), range(12, 16)
HIDDEN_STATE, CELL_STATE = 18, 19
TANH_ACTIVATION = 4  # in the schema's ActivationFunctionType

_GATE_LIMIT = 8  # the integer kernel stores a gate's products and their sum in Q3.12
_CELL_LEVELS = 1 << 15


@frozen_op
class SequenceLstm(Op):
    """Returns the hidden state of every step. Each state operand is an `InitialState` that has no other user."""

    time_major: bool = False
    cell_clip: float = 0.0  # 0 for no clipping
    # Only for int8. The last intermediate has the type of the hidden state.
    cell_scale: float = 0.0
    intermediates: tuple[TensorType, ...] = ()
    name = "UNIDIRECTIONAL_SEQUENCE_LSTM"
    scale_constraint = ScaleConstraint.INDEPENDENT
    options_table = OptionsTable(
        "UnidirectionalSequenceLSTMOptions",
        constants={"fusedActivationFunction": TANH_ACTIVATION},
        time_major="timeMajor",
        cell_clip="cellClip",
    )
    decodable = foldable = False

    def infer(self, x: Node, *operands: Node) -> TensorType:
        return TensorType(x.dtype, (*x.shape[:2], operands[0].shape[0]))

    def evaluate(self, xp: ArrayModule, *arrays: Any) -> Array:
        return self._run_steps(xp, arrays, arrays[HIDDEN_STATE], arrays[CELL_STATE])[0]

    def estimate_cost(self, shapes: Sequence[tuple[int, ...]], element_count: int) -> Cost:
        product_count = 4 * element_count * (math.prod(shapes[0][2:]) + shapes[1][0])
        return Cost(product_count, 4 * element_count, product_count)

    def _run_steps(self, xp: ArrayModule, arrays: Sequence[Any], hidden: Array, cell: Array) -> tuple[Array, ...]:
        """Return the output sequence, and the final hidden and cell states."""

        def clip_gates(gates: Array) -> Array:
            return xp.clip(gates, -_GATE_LIMIT, _GATE_LIMIT) if self.cell_scale else gates

        input_weights, recurrent_weights, bias = (
            xp.concatenate([arrays[index] for index in group]) for group in (INPUT_WEIGHTS, RECURRENT_WEIGHTS, BIASES)
        )
        time_axis, outputs = int(not self.time_major), []
        for projection in xp.moveaxis(clip_gates(arrays[0] @ input_weights.T + bias), time_axis, 0):
            gates = xp.split(clip_gates(projection + clip_gates(hidden @ recurrent_weights.T)), 4, -1)
            input_gate, forget_gate, output_gate = (LOGISTIC.evaluate(xp, gates[index]) for index in (0, 1, 3))
            cell = forget_gate * cell + input_gate * xp.tanh(gates[2])
            if self.cell_clip > 0:
                cell = xp.clip(cell, -self.cell_clip, self.cell_clip)
            if self.cell_scale:
                cell = xp.clip(xp.rint(cell / self.cell_scale), -_CELL_LEVELS, _CELL_LEVELS - 1) * self.cell_scale
            hidden = output_gate * xp.tanh(cell)
            for type in self.intermediates[-1:]:
                hidden = dequantize_array(xp, quantize_array(xp, hidden, type), type)
            outputs.append(hidden)
        return xp.stack(outputs, time_axis), hidden, cell


@frozen_op
class StatefulLstm(SequenceLstm, ContextualOp):
    """Each state operand is a `VariableTensor`, so a call continues from the final state of the previous call."""

    key: object = field(default_factory=object)
    pure = False

    def execute(self, context: EvaluationContext, *arrays: Any) -> Array:
        states = context.state.get(self.key, (arrays[HIDDEN_STATE], arrays[CELL_STATE]))
        outputs, *context.state[self.key] = self._run_steps(context.xp, arrays, *states)
        return outputs


@frozen_op
class InitialState(Op):
    """A BROADCAST_TO into a variable tensor, which resets the state of a fused LSTM in every call.

    LiteRT would evaluate a RESHAPE of a constant only once, and TFLite Micro has no int16 FILL.
    """

    name = "INITIAL_STATE"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    writes_variable_tensor = moves_data = True
    decodable = foldable = pure = False  # so that two states never share a tensor

    def infer(self, x: Node, shape: Node) -> TensorType:
        return x.type.replace_shape(shape.require_ints("shape"))

    def evaluate(self, xp: ArrayModule, x: Array, shape: Array) -> Array:
        return xp.broadcast_to(x, tuple(shape.tolist()))

    def encode(self) -> Builtin:
        return Builtin("BROADCAST_TO")
