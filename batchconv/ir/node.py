"""Nodes, and the four structural ops."""

from typing import Any

from batchconv.diagnostics import DiagnosticError, Origin
from batchconv.ir.dims import Dim
from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.ir.op import Op
from batchconv.ir.traits import ScaleConstraint
from batchconv.ir.types import INDEX_TYPES, TensorType
from gpu_kernels import ArrayModule, HostArray, LazyConstant

_MAX_LISTED_ELEMENTS = 1 << 22  # limits memory use, since a small file can declare any size


def _materialize(data: HostArray | LazyConstant) -> HostArray:
    return data.compute() if isinstance(data, LazyConstant) else data


class Node:
    """An op applied to operands, and the resulting value. Nodes compare by identity; only a `Builder` creates them.

    `constant_data` is a constant's array or lazy constant. `symbolic_value` holds the known elements of a small
    non-constant integer tensor: an object array of integers, symbolic dimensions and None for unknown elements.
    """

    __slots__ = ("constant_data", "dtype", "inputs", "op", "origin", "shape", "symbolic_value", "type")
    __match_args__ = ("op", "inputs")

    def __init__(self, op: Op, inputs: tuple["Node", ...], type: TensorType, origin: Origin) -> None:
        self.op = op
        self.inputs = inputs
        self.type = type
        self.dtype = type.dtype
        self.shape = type.shape
        self.origin = origin
        self.constant_data: HostArray | LazyConstant | None = op.value if isinstance(op, Const) else None
        self.symbolic_value: HostArray | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def producer(self) -> "Node":
        """The node whose op computes this value: the operand of a `GetResult`, and otherwise this node."""
        return self.inputs[0] if type(self.op) is GetResult else self

    @property
    def is_constant(self) -> bool:
        return self.constant_data is not None

    @property
    def value(self) -> HostArray | None:
        """A constant's array. This materializes a lazy constant, so check the shape first."""
        return None if self.constant_data is None else _materialize(self.constant_data)

    @property
    def scalar(self) -> Any:
        """The Python number in an unquantized constant of one element, and otherwise None."""
        if self.constant_data is None or self.constant_data.size != 1 or self.type.quant:
            return None
        return _materialize(self.constant_data).item()

    @property
    def ints(self) -> tuple[int, ...] | None:
        """The flattened elements of an int32 or int64 constant with at most `_MAX_LISTED_ELEMENTS` elements, or
        None.
        """
        if (
            self.dtype not in INDEX_TYPES
            or self.constant_data is None
            or self.constant_data.size > _MAX_LISTED_ELEMENTS
        ):
            return None
        return tuple(_materialize(self.constant_data).ravel().tolist())

    def require_ints(self, role: str) -> tuple[int, ...]:
        if (ints := self.ints) is None:
            raise DiagnosticError(
                f"{role} must be a constant integer tensor of at most {_MAX_LISTED_ELEMENTS:,} elements; got "
                f"{self.type}"
            )
        return ints

    def require_int(self, role: str) -> int:
        if len(ints := self.require_ints(role)) != 1:
            raise DiagnosticError(f"{role} must be a single value; got {list(ints)}")
        return ints[0]

    def get_elements(self, role: str) -> tuple[Dim | None, ...]:
        """Return the flattened elements of a statically shaped integer tensor, with None for unknown ones."""
        if (ints := self.ints) is not None:
            return ints
        if self.symbolic_value is not None:
            return tuple(self.symbolic_value.flat)
        count = 1
        for length in self.shape:
            if not isinstance(length, int) or self.dtype not in INDEX_TYPES:
                raise DiagnosticError(f"{role} must be an integer tensor with a static shape; got {self.type}")
            count *= length
        if count > _MAX_LISTED_ELEMENTS:
            raise DiagnosticError(f"{role} ({self.type}) has more than {_MAX_LISTED_ELEMENTS:,} elements")
        return (None,) * count

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.origin.name!r}: {self.type}>"


@fast_dataclass(eq=False)
class Input(Op):
    type: TensorType
    default: HostArray | None = None  # the source's value for an input that is not fed
    name = "INPUT"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    pure = False

    def infer(self) -> TensorType:
        return self.type


class Const(Op):
    name = "CONST"
    scale_constraint = ScaleConstraint.UNQUANTIZED

    def __init__(self, value: HostArray | LazyConstant) -> None:
        self.value = value

    def evaluate(self, xp: ArrayModule) -> Any:
        return xp.asarray(_materialize(self.value))


@fast_dataclass()
class GetResult(Op):
    """Extracts one result of a multi-result op."""

    index: int
    name = "PICK"
    scale_constraint = ScaleConstraint.SELECTS_INPUT

    def infer(self, results: Node) -> TensorType:
        return results.type.results[self.index]

    def evaluate(self, xp: ArrayModule, results: Any) -> Any:
        return results[self.index]


@fast_dataclass()
class NoValue(Op):
    """The placeholder for an omitted optional operand."""

    name = "ABSENT"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    foldable = False

    def infer(self) -> TensorType:
        return TensorType.from_results()

    def evaluate(self, xp: ArrayModule) -> None:
        return None
