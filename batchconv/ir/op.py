"""The base class of ops, and their traits."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import TYPE_CHECKING, Any, NamedTuple, Self, dataclass_transform

from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.ir.options_table import NO_OPTIONS, OptionsTable
from batchconv.ir.traits import FixedOutput, Saturation, ScaleConstraint
from batchconv.ir.types import TensorType
from gpu_kernels import ArrayModule

if TYPE_CHECKING:
    from batchconv.ir.graph import Graph


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen_op[T](cls: type[T]) -> type[T]:
    """Define `cls` as a frozen dataclass that compares by its fields."""
    return fast_dataclass()(cls)


class Builtin(NamedTuple):
    """An operator in terms of the TFLite schema, so that only the writer has to import the schema."""

    code: str  # a BuiltinOperator, or the name of a custom operator
    table: str = ""  # the options' table
    fields: Mapping[str, Any] = {}  # by their names in the generated classes; a dtype stands for its TensorType
    subgraph_fields: Sequence[str] = ()  # the fields that get the indices of the op's subgraphs
    custom_options: bytes | None = None  # makes the operator a custom one


class Cost(NamedTuple):
    """The resources that one evaluation of an op uses."""

    work: float  # a conservative estimate in elementwise operations, each of about a nanosecond
    scratch_size: int = 0  # the element count of the largest temporary array
    product_count: int = 0  # the multiplications in matrix products and convolutions


class Op:
    """Subclasses are dataclasses, usually through `frozen_op`. Fields are op attributes, and define equality.

    Operands are those of the TFLite builtin, in the same order, whether or not they are constant.
    """

    name: str
    options_table: OptionsTable = NO_OPTIONS
    decodable = True  # if false, or if the op is impure, the .tflite reader keeps its operator opaque
    data_operands = slice(0, 1)  # the operands whose dtype selects the kernel

    moves_data = False  # results are copies of elements of the data operands, and share their quantization
    is_view = False  # moves the data of operand 0 only, and `evaluate` usually returns a view
    elementwise = False  # operands broadcast, and may be of unknown rank
    any_rank = False  # `infer` handles operands of unknown rank
    kernel: str | None = None  # the key in `gpu_kernels.OPERATIONS`
    foldable = True
    pure = True  # deterministic and without side effects; impure ops are never deduplicated or folded
    random = False
    has_uninitialized_outputs = False  # the runtime may not write elements that `evaluate` sets to zero
    has_declared_type = False  # the type is declared, not inferred, so rewriting only replaces operands
    is_foreign = False  # a custom operator whose kernel the application provides; `name` is arbitrary
    runs_in_python = True  # whether the interpreter in ai-edge-litert has a kernel for it
    discontinuous = False  # a rounding error in an operand can make a large difference
    is_linear = False  # a linear function of its data operands, apart from a fused activation
    filters_elements = False  # it returns the indices of elements that pass a test, so possibly none
    reads_shape_only = False  # the result does not depend on the operand's elements
    writes_variable_tensor = False  # the result is a variable tensor, which its user updates in place
    intermediates: tuple[TensorType, ...] = ()  # tensors that only hold quantization parameters for the kernel
    clamp_range: tuple[float, float] | None = None  # the op only clamps its operand to these bounds

    # Quantization traits. `scale_constraint` has no default, so that every op states whether it is quantized.
    scale_constraint: ScaleConstraint
    fixed_output: FixedOutput | None = None
    saturation: Saturation | None = None  # lets calibration narrow the operand's range
    has_wide_range = False  # values span too many orders of magnitude, so only `integers_only` quantizes the op
    is_channelwise = False  # a positive gain on a channel of the one activation passes to that channel of the result
    has_float16_constants = False  # float16 quantization applies to constant operands, although they are not weights

    @property
    def shares_scale(self) -> bool:
        """Whether operands and results have the same quantization parameters."""
        return self.scale_constraint in (ScaleConstraint.SAME_AS_INPUT, ScaleConstraint.SELECTS_INPUT)

    def infer(self, *inputs: Any, **_: Any) -> TensorType:
        """Return the result type for the operand nodes `inputs`. Raise `DiagnosticError` if they are invalid."""
        raise NotImplementedError

    def evaluate(self, xp: ArrayModule, *arrays: Any, **_: Any) -> Any:
        """Return the result as an `xp` (NumPy or CuPy) array, or a sequence for several. Do not mutate `arrays`."""
        raise NotImplementedError

    def estimate_cost(self, shapes: Sequence[tuple[int, ...]], element_count: int) -> Cost:
        """Return the cost for operands of `shapes` and results of `element_count` elements in total."""
        return Cost(element_count)

    def encode(self) -> Builtin:
        """Return the operator for this op. Only an op that is not the builtin called `name` overrides this."""
        table = self.options_table
        return Builtin(self.name, table.name, table.encode_fields(self), table.subgraph_fields)

    @property
    def subgraphs(self) -> "tuple[Graph, ...]":
        return ()

    def replace_subgraphs(self, *subgraphs: "Graph") -> Self:
        raise NotImplementedError
