"""Matrix products, softmax and normalization."""

import math
from collections.abc import Sequence

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Cost, Dim, Node, Op, TensorType, frozen_op
from batchconv.ir.dims import broadcast, can_equal, divide, multiply_dims
from batchconv.ir.options_table import OptionsTable
from batchconv.ir.traits import FixedOutput, ScaleConstraint
from batchconv.ir.types import BF16, F16, F32
from batchconv.ops.common import require_rank, require_same_dtype
from batchconv.ops.elementwise import ACTIVATION_FIELD, Activated
from gpu_kernels import Array, ArrayModule

_PRODUCTS_PER_WORK_UNIT = 32  # in a matrix product with at least this many columns


def matmul(xp: ArrayModule, x: Array, y: Array) -> Array:
    """Return `x @ y`, in one BLAS call if `y` has rank 2. Half precision accumulates in float32."""
    if x.dtype in (F16, BF16):
        x, y = x.astype(F32), y.astype(F32)
    if y.ndim == 2:
        return (x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) @ y).reshape((*x.shape[:-1], y.shape[1]))
    return x @ y


def is_hybrid(node: Node) -> bool:
    """Return whether `node` has float activations and quantized weights."""
    x, weights = node.op.get_input_weights_bias(node.inputs)[:2] if isinstance(node.op, WeightedOp) else node.inputs[:2]
    return x.type.quant is None and weights.type.quant is not None


def is_per_channel(weights: Node) -> bool:
    return weights.type.quant is not None and len(weights.type.quant.scales) > 1


@frozen_op
class WeightedOp(Activated):
    """An op with an input, weights and a bias. Each channel (last axis) of the result has its own weights and bias."""

    channel_axis = 0  # of the weights
    operand_indices = (0, 1, 2)  # of the input, the weights and the bias among the operands

    def get_input_weights_bias(self, operands: Sequence[Node]) -> tuple[Node, Node, Node]:
        x, weights, bias = self.operand_indices
        return operands[x], operands[weights], operands[bias]

    def replace_input_weights_bias(
        self, operands: Sequence[Node], x: Node, weights: Node, bias: Node
    ) -> tuple[Node, ...]:
        replacements = dict(zip(self.operand_indices, (x, weights, bias)))
        return tuple(replacements.get(position, operand) for position, operand in enumerate(operands))

    def infer_output_channels(self, x: Node, weights: Node, bias: Node) -> Dim:
        require_same_dtype(x, weights, bias)
        require_rank(bias, 1, "bias")
        if not can_equal(channels := weights.shape[self.channel_axis], bias.shape[0]):
            raise DiagnosticError(
                f"bias {bias.type} must have one element for each of the {channels} output channels of weights "
                f"{weights.type}"
            )
        return channels

    def estimate_cost(self, shapes: Sequence[tuple[int, ...]], element_count: int) -> Cost:
        x, weights, bias = (shapes[position] for position in self.operand_indices)
        channel_count = max(math.prod(bias), 1)
        product_count = min(element_count // channel_count, math.prod(x[:-1])) * math.prod(weights)
        return Cost(product_count / min(channel_count, _PRODUCTS_PER_WORK_UNIT), product_count=product_count)


@frozen_op
class Affine(WeightedOp):
    """A layer whose operands are the input, the weights and the bias, in that order."""

    data_operands = slice(0, 3)


@frozen_op
class FullyConnected(Affine):
    """Weights are [out, in]. The input is flattened to rows of `in` elements, unless `keep_dims`."""

    keep_dims: bool = False
    asymmetric_inputs: bool = False  # how a hybrid kernel quantizes its input
    name = "FULLY_CONNECTED"
    scale_constraint = ScaleConstraint.INDEPENDENT
    options_table = OptionsTable(
        "FullyConnectedOptions",
        activation=ACTIVATION_FIELD,
        keep_dims="keepNumDims",
        asymmetric_inputs="asymmetricQuantizeInputs",
    )

    def infer(self, x: Node, weights: Node, bias: Node) -> TensorType:
        require_rank(weights, 2, "weights")
        channels = self.infer_output_channels(x, weights, bias)
        if not self.keep_dims and not (x.rank == 2 and can_equal(x.shape[1], weights.shape[1])):
            return TensorType(x.dtype, (divide(multiply_dims(x.shape), weights.shape[1]), channels))
        if not x.rank or not can_equal(x.shape[-1], weights.shape[1]):
            raise DiagnosticError(
                f"weights.shape[1] ({weights.shape[1]}) must equal input.shape[-1]; got weights {weights.type} and "
                f"input {x.type}"
            )
        return TensorType(x.dtype, (*x.shape[:-1], channels))

    def evaluate(self, xp: ArrayModule, x: Array, weights: Array, bias: Array) -> Array:
        rows = x if self.keep_dims or x.shape[1:] == weights.shape[1:] else x.reshape(-1, weights.shape[1])
        return self.apply_activation(xp, matmul(xp, rows, weights.T) + bias)


@frozen_op
class BatchMatMul(Op):
    transpose_x: bool = False
    transpose_y: bool = False
    name = "BATCH_MATMUL"
    scale_constraint = ScaleConstraint.INDEPENDENT
    options_table = OptionsTable("BatchMatMulOptions", transpose_x="adjX", transpose_y="adjY")
    data_operands = slice(0, 2)

    def infer(self, x: Node, y: Node) -> TensorType:
        if min(x.rank, y.rank) < 2:
            raise DiagnosticError(f"operands must be matrices of rank 2 or more; got {x.type} and {y.type}")
        rows, depth = x.shape[:-3:-1] if self.transpose_x else x.shape[-2:]
        other_depth, columns = y.shape[:-3:-1] if self.transpose_y else y.shape[-2:]
        if not can_equal(depth, other_depth):
            raise DiagnosticError(f"matrices {x.type} and {y.type} cannot be multiplied")
        return TensorType(require_same_dtype(x, y), (*broadcast(x.shape[:-2], y.shape[:-2]), rows, columns))

    def evaluate(self, xp: ArrayModule, x: Array, y: Array) -> Array:
        return matmul(xp, x.swapaxes(-1, -2) if self.transpose_x else x, y.swapaxes(-1, -2) if self.transpose_y else y)

    def estimate_cost(self, shapes: Sequence[tuple[int, ...]], element_count: int) -> Cost:
        depth = shapes[0][-2 if self.transpose_x else -1] if len(shapes[0]) > 1 else 1
        return Cost(element_count * max(depth / _PRODUCTS_PER_WORK_UNIT, 1), product_count=element_count * depth)


@frozen_op
class LastAxisFunction(Op):
    def infer(self, x: Node) -> TensorType:
        if not x.rank:
            raise DiagnosticError(f"operand cannot be a scalar; got {x.type}")
        return TensorType(x.dtype, x.shape)


def _reduce_max(x: Array) -> Array:
    return x.max(-1, keepdims=True) if x.size else x


@frozen_op
class Softmax(LastAxisFunction):
    beta: float = 1.0
    name = "SOFTMAX"
    scale_constraint = ScaleConstraint.FIXED_OUTPUT
    fixed_output = FixedOutput(1 / 256, -128)
    options_table = OptionsTable("SoftmaxOptions", beta="beta")

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        powers = xp.exp((x - _reduce_max(x)) * self.beta)
        return powers / powers.sum(-1, keepdims=True)


@frozen_op
class LogSoftmax(LastAxisFunction):
    name = "LOG_SOFTMAX"
    scale_constraint = ScaleConstraint.FIXED_OUTPUT
    fixed_output = FixedOutput(1 / 16, 127)

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        shifted = x - _reduce_max(x)
        return shifted - xp.log(xp.exp(shifted).sum(-1, keepdims=True))


@frozen_op
class L2Normalization(LastAxisFunction):
    """The kernel has a fixed epsilon, the default of `tf.math.l2_normalize`."""

    name = "L2_NORMALIZATION"
    scale_constraint = ScaleConstraint.FIXED_OUTPUT
    fixed_output = FixedOutput(1 / 128, 0)
    options_table = OptionsTable("L2NormOptions")
    epsilon = 1e-12  # the minimum sum of squares

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        return x / xp.sqrt(xp.maximum((x * x).sum(-1, keepdims=True), self.epsilon))


@frozen_op
class LocalResponseNormalization(LastAxisFunction):
    radius: int
    bias: float
    alpha: float
    beta: float
    name = "LOCAL_RESPONSE_NORMALIZATION"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    options_table = OptionsTable(
        "LocalResponseNormalizationOptions", radius="radius", bias="bias", alpha="alpha", beta="beta"
    )

    def infer(self, x: Node) -> TensorType:
        require_rank(x, 4, "input")
        if self.radius < 0:
            raise DiagnosticError(f"radius cannot be negative; got {self.radius}")
        return super().infer(x)

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        channels = x.shape[3]
        radius = min(self.radius, channels)
        squares = xp.pad(x * x, [(0, 0)] * 3 + [(radius, radius)])
        total = sum(squares[..., start : start + channels] for start in range(2 * radius + 1))
        return x * (self.bias + self.alpha * total) ** -self.beta
