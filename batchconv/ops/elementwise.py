"""Elementwise ops."""

import math
from collections.abc import Mapping
from dataclasses import field

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, Node, Op, TensorType, frozen_op
from batchconv.ir.dims import broadcast
from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.ir.options_table import NO_OPTIONS, EnumCode, OptionsTable
from batchconv.ir.traits import FixedOutput, Saturation, ScaleConstraint
from batchconv.ir.types import (
    BOOL,
    C64,
    F32,
    F64,
    FLOATS,
    STRING,
    get_dtype_name,
)
from batchconv.ops.common import (
    require_dtype,
    require_floats,
    require_same_dtype,
)
from gpu_kernels import OPERATIONS, Array, ArrayModule

_INTEGER_KERNELS = {"abs", "neg", "sign", "square", "relu", "relu6", "relu1", "relu01"}
_BOOLEAN_KERNELS = {"logical_and", "logical_not", "logical_or"}
_BITWISE_KERNELS = {"bitwise_xor", "right_shift"}
_FLOAT_KERNELS = {"atan2", "prelu"}
_COMPLEX_KERNELS = {"add", "sub", "mul", "div", "pow", "equal", "not_equal", "abs", "neg", "sign"}
_COMPLEX_KERNELS |= {"square", "sqrt", "rsqrt", "exp", "log", "sin", "cos", "tanh", "logistic"}


def _require_valid_dtype(op: "Unary | Binary", x: Node) -> None:
    """Reject a dtype of `x` for which `op` is mathematically undefined, regardless of the target's kernels."""
    kernel = op.kernel
    if x.type.quant:
        return
    if kernel in _BOOLEAN_KERNELS:
        defined = x.dtype == BOOL
    elif x.dtype in FLOATS:
        defined = kernel not in _BITWISE_KERNELS
    elif x.dtype.kind in "iu":
        defined = kernel in _INTEGER_KERNELS if isinstance(op, Unary) else kernel not in _FLOAT_KERNELS
    elif x.dtype in (BOOL, STRING):
        defined = kernel in ("equal", "not_equal")
    else:
        defined = x.dtype.kind == "c" and kernel in _COMPLEX_KERNELS
    if not defined:
        raise DiagnosticError(f"{op.name} is not defined for {get_dtype_name(x.dtype)}")


@fast_dataclass(eq=False)
class Unary(Op):
    """A unary function with an entry in `gpu_kernels.OPERATIONS`."""

    name: str
    kernel: str = field()
    scale_constraint: ScaleConstraint = field()
    fixed_output: FixedOutput | None = None
    clamp_range: tuple[float, float] | None = None
    saturation: Saturation | None = None
    has_wide_range: bool = False
    is_channelwise: bool = False
    is_linear: bool = False
    discontinuous: bool = False
    elementwise = True

    def infer(self, x: Node) -> TensorType:
        _require_valid_dtype(self, x)
        return TensorType(x.dtype, x.shape)

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        return OPERATIONS[self.kernel].formula(xp, x)


ABS = Unary("ABS", "abs", ScaleConstraint.INDEPENDENT)
CEIL = Unary("CEIL", "ceil", ScaleConstraint.UNQUANTIZED, discontinuous=True)
COS = Unary("COS", "cos", ScaleConstraint.UNQUANTIZED)
ELU = Unary("ELU", "elu", ScaleConstraint.INDEPENDENT)
ERF = Unary("ERF", "erf", ScaleConstraint.UNQUANTIZED)
ERFC = Unary("ERFC", "erfc", ScaleConstraint.UNQUANTIZED)
EXP = Unary("EXP", "exp", ScaleConstraint.INDEPENDENT, has_wide_range=True)
FLOOR = Unary("FLOOR", "floor", ScaleConstraint.UNQUANTIZED, discontinuous=True)
HARD_SWISH = Unary("HARD_SWISH", "hard_swish", ScaleConstraint.INDEPENDENT, saturation=Saturation(-3))
LOG = Unary("LOG", "log", ScaleConstraint.INDEPENDENT, has_wide_range=True)
LOGICAL_NOT = Unary("LOGICAL_NOT", "logical_not", ScaleConstraint.UNQUANTIZED)
LOGISTIC = Unary(
    "LOGISTIC",
    "logistic",
    ScaleConstraint.FIXED_OUTPUT,
    fixed_output=FixedOutput(1 / 256, -128),
    saturation=Saturation(-1, 1, decay_rate=1),
)
NEG = Unary("NEG", "neg", ScaleConstraint.UNQUANTIZED, is_linear=True)
RELU = Unary("RELU", "relu", ScaleConstraint.INDEPENDENT, clamp_range=(0, math.inf), is_channelwise=True)
RELU6 = Unary("RELU6", "relu6", ScaleConstraint.INDEPENDENT, clamp_range=(0, 6), is_channelwise=True)
RELU_0_TO_1 = Unary("RELU_0_TO_1", "relu01", ScaleConstraint.INDEPENDENT, clamp_range=(0, 1))
RELU_N1_TO_1 = Unary("RELU_N1_TO_1", "relu1", ScaleConstraint.INDEPENDENT, clamp_range=(-1, 1))
ROUND = Unary("ROUND", "round", ScaleConstraint.UNQUANTIZED, discontinuous=True)
RSQRT = Unary("RSQRT", "rsqrt", ScaleConstraint.INDEPENDENT, has_wide_range=True)
SIGN = Unary("SIGN", "sign", ScaleConstraint.UNQUANTIZED, discontinuous=True)
SIN = Unary("SIN", "sin", ScaleConstraint.UNQUANTIZED)
SQRT = Unary("SQRT", "sqrt", ScaleConstraint.INDEPENDENT, has_wide_range=True)
SQUARE = Unary("SQUARE", "square", ScaleConstraint.UNQUANTIZED)
TANH = Unary(
    "TANH",
    "tanh",
    ScaleConstraint.FIXED_OUTPUT,
    fixed_output=FixedOutput(1 / 128, 0),
    saturation=Saturation(-1, 1, decay_rate=2),
)

# The runtime silently ignores any other fused activation.
FUSED_ACTIVATIONS: Mapping[Unary | None, int] = {None: 0, RELU: 1, RELU_N1_TO_1: 2, RELU6: 3}
ACTIVATION_FIELD = EnumCode("fusedActivationFunction", FUSED_ACTIVATIONS)


@fast_dataclass(kw_only=True)
class Activated(Op):
    """An op whose builtin supports a fused activation."""

    activation: Unary | None = None

    def apply_activation(self, xp: ArrayModule, result: Array) -> Array:
        return result if self.activation is None else self.activation.evaluate(xp, result)


@frozen_op
class Binary(Activated):
    name: str
    kernel: str = field(compare=False)
    scale_constraint: ScaleConstraint = field(compare=False)
    options_table: OptionsTable = field(compare=False, default=NO_OPTIONS)  # required to fuse an activation
    has_wide_range: bool = field(compare=False, default=False)
    has_float16_constants: bool = field(compare=False, default=False)
    is_channelwise: bool = field(compare=False, default=False)
    is_linear: bool = field(compare=False, default=False)
    compares: bool = field(compare=False, default=False)
    discontinuous: bool = field(compare=False, default=False)
    data_operands = slice(0, 2)
    elementwise = True

    def infer(self, x: Node, y: Node) -> TensorType:
        dtype = require_same_dtype(x, y)
        _require_valid_dtype(self, x)
        return TensorType(BOOL if self.compares else dtype, broadcast(x.shape, y.shape))

    def evaluate(self, xp: ArrayModule, x: Array, y: Array) -> Array:
        if self.kernel in ("div", "floor_div", "floor_mod") and y.dtype.kind in "iu" and x.size and not y.all():
            raise ValueError("an integer is divided by zero")
        return self.apply_activation(xp, OPERATIONS[self.kernel].formula(xp, x, y))


def _create_comparison(name: str) -> Binary:
    # LiteRT's quantized kernels round both operands to multiples of 1/256, so distinct small values compare equal.
    return Binary(name, name.lower(), ScaleConstraint.UNQUANTIZED, compares=True, discontinuous=True)


_ADD_OPTIONS = OptionsTable("AddOptions", activation=ACTIVATION_FIELD, constants={"potScaleInt16": False})
_SUB_OPTIONS = OptionsTable("SubOptions", activation=ACTIVATION_FIELD, constants={"potScaleInt16": False})
_MUL_OPTIONS = OptionsTable("MulOptions", activation=ACTIVATION_FIELD)
_DIV_OPTIONS = OptionsTable("DivOptions", activation=ACTIVATION_FIELD)

ADD = Binary("ADD", "add", ScaleConstraint.INDEPENDENT, _ADD_OPTIONS, has_float16_constants=True, is_linear=True)
SUB = Binary("SUB", "sub", ScaleConstraint.INDEPENDENT, _SUB_OPTIONS, has_float16_constants=True, is_linear=True)
MUL = Binary("MUL", "mul", ScaleConstraint.INDEPENDENT, _MUL_OPTIONS, is_channelwise=True, has_float16_constants=True)
DIV = Binary("DIV", "div", ScaleConstraint.UNQUANTIZED, _DIV_OPTIONS)
ATAN2 = Binary("ATAN2", "atan2", ScaleConstraint.UNQUANTIZED, discontinuous=True)
FLOOR_DIV = Binary("FLOOR_DIV", "floor_div", ScaleConstraint.UNQUANTIZED, discontinuous=True)
FLOOR_MOD = Binary("FLOOR_MOD", "floor_mod", ScaleConstraint.UNQUANTIZED, discontinuous=True)
MAXIMUM = Binary("MAXIMUM", "maximum", ScaleConstraint.SELECTS_INPUT)
MINIMUM = Binary("MINIMUM", "minimum", ScaleConstraint.SELECTS_INPUT)
POW = Binary("POW", "pow", ScaleConstraint.UNQUANTIZED)
PRELU = Binary("PRELU", "prelu", ScaleConstraint.INDEPENDENT, is_channelwise=True, has_float16_constants=True)
SQUARED_DIFFERENCE = Binary(
    "SQUARED_DIFFERENCE", "squared_difference", ScaleConstraint.INDEPENDENT, has_wide_range=True
)
LOGICAL_AND = Binary("LOGICAL_AND", "logical_and", ScaleConstraint.UNQUANTIZED)
LOGICAL_OR = Binary("LOGICAL_OR", "logical_or", ScaleConstraint.UNQUANTIZED)
BITWISE_XOR = Binary("BITWISE_XOR", "bitwise_xor", ScaleConstraint.UNQUANTIZED)
RIGHT_SHIFT = Binary("RIGHT_SHIFT", "right_shift", ScaleConstraint.UNQUANTIZED)
EQUAL = _create_comparison("EQUAL")
NOT_EQUAL = _create_comparison("NOT_EQUAL")
LESS = _create_comparison("LESS")
LESS_EQUAL = _create_comparison("LESS_EQUAL")
GREATER = _create_comparison("GREATER")
GREATER_EQUAL = _create_comparison("GREATER_EQUAL")


@frozen_op
class Cast(Op):
    dtype: DType
    name = "CAST"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    options_table = OptionsTable(result_dtype_field="dtype")
    kernel = "cast"
    elementwise = True

    @property
    def discontinuous(self) -> bool:  # type: ignore[override]
        return self.dtype not in (F32, F64, C64)

    def infer(self, x: Node) -> TensorType:
        if STRING in (x.dtype, self.dtype):
            raise DiagnosticError("strings cannot be cast")
        return TensorType(self.dtype, x.shape)

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        return (x.real if x.dtype.kind == "c" and self.dtype.kind != "c" else x).astype(self.dtype)


@frozen_op
class Select(Op):
    name = "SELECT_V2"
    scale_constraint = ScaleConstraint.SELECTS_INPUT
    data_operands = slice(1, 3)
    moves_data = elementwise = True

    def infer(self, condition: Node, x: Node, y: Node) -> TensorType:
        require_dtype(condition, [BOOL], "condition")
        require_same_dtype(x, y)
        return x.type.replace_shape(broadcast(broadcast(x.shape, y.shape), condition.shape))

    def evaluate(self, xp: ArrayModule, condition: Array, x: Array, y: Array) -> Array:
        return xp.where(condition, x, y)


@frozen_op
class FloatFunction(Op):
    """A unary float function that has attributes, and therefore no entry in `gpu_kernels.OPERATIONS`."""

    elementwise = True

    def infer(self, x: Node) -> TensorType:
        require_floats(x)
        return TensorType(x.dtype, x.shape)


@frozen_op
class LeakyRelu(FloatFunction):
    alpha: float
    name = "LEAKY_RELU"
    scale_constraint = ScaleConstraint.INDEPENDENT
    is_channelwise = True
    options_table = OptionsTable("LeakyReluOptions", alpha="alpha")

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        return xp.where(x > 0, x, x * self.alpha)


@frozen_op
class Gelu(FloatFunction):
    approximate: bool = False
    name = "GELU"
    scale_constraint = ScaleConstraint.INDEPENDENT
    saturation = Saturation(-5)
    options_table = OptionsTable("GeluOptions", approximate="approximate")

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        if self.approximate:
            return x / 2 * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        return x / 2 * ERFC.evaluate(xp, -x * math.sqrt(0.5))
