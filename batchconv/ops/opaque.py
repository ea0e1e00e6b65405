"""Operators and tensors of a .tflite source that batchconv does not model, and preserves unchanged."""

from typing import Any, Self

from batchconv.ir import (
    Builtin,
    ContextualOp,
    EvaluationContext,
    Graph,
    Input,
    Node,
    NoValue,
    Op,
    TensorType,
    frozen_op,
)
from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.ir.traits import ScaleConstraint
from gpu_kernels import ArrayModule

TENSOR = "tensor"  # the `op` of an origin whose name is that of a tensor in a .tflite source


@fast_dataclass(eq=False)
class Opaque(ContextualOp):
    """Results are always read through `GetResult`. Operands after the first `arity` are control dependencies."""

    builtin: Builtin
    code_version: int
    arity: int
    type: TensorType
    intermediates: tuple[TensorType, ...] = ()
    graphs: tuple[Graph, ...] = ()
    name = "OPAQUE"  # so that no rule matches it as the modeled op with the same code
    scale_constraint = ScaleConstraint.UNQUANTIZED
    has_declared_type = True
    pure = False
    discontinuous = True

    def infer(self, *_: Node) -> TensorType:
        return self.type

    def execute(self, context: EvaluationContext, *arrays: Any) -> Any:
        return context.run_opaque_op(self, arrays)

    def encode(self) -> Builtin:
        return self.builtin

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return self.graphs

    def replace_subgraphs(self, *subgraphs: Graph) -> Self:
        """Keep the subgraphs unchanged, because the operator's requirements on them are unknown."""
        return self


@fast_dataclass(eq=False)
class VariableTensor(Input):
    """State that starts at zero, and that the operator which reads it updates in place, as a fused LSTM does."""

    name = "VARIABLE_TENSOR"
    scale_constraint = ScaleConstraint.UNQUANTIZED

    def evaluate(self, xp: ArrayModule) -> Any:
        return xp.zeros([dim if isinstance(dim, int) else 1 for dim in self.type.shape], self.type.dtype)


@frozen_op
class After(NoValue):
    """As an effect of a graph, keeps its operand live. The writer emits no operator for it."""

    name = "AFTER"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    has_declared_type = True
    pure = False

    def infer(self, *_: Node) -> TensorType:
        return TensorType.from_results()

    def evaluate(self, xp: ArrayModule, *_: Any) -> None:
        return None


def get_display_name(op: Op) -> str:
    return op.builtin.code if isinstance(op, Opaque) else op.name
