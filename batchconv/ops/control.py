"""Loops and branches. Their subgraphs capture only constants; every other value is an operand."""

from functools import cached_property
from typing import Any

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import (
    Builtin,
    ContextualOp,
    EvaluationContext,
    Graph,
    Input,
    Node,
    Op,
    SymbolicDim,
    TensorType,
    frozen_op,
)
from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.ir.options_table import OptionsTable
from batchconv.ir.traits import ScaleConstraint
from batchconv.ir.types import BOOL
from batchconv.ops.common import require_dtype, to_ints
from gpu_kernels import Array, ArrayModule


def join_types(a: TensorType, b: TensorType) -> TensorType:
    """Return the most specific type that covers both `a` and `b`."""
    if a.dtype != b.dtype:
        raise DiagnosticError(f"one value cannot be both {a} and {b}")
    if not (a.ranked and b.ranked) or len(a.shape) != len(b.shape):
        return TensorType(a.dtype, (), a.quant, ranked=False)
    return a.replace_shape(tuple(x if x == y else SymbolicDim.create() for x, y in zip(a.shape, b.shape)))


class ControlFlowOp(ContextualOp):
    """An op that executes subgraphs."""

    foldable = False  # a loop over constants may never end
    any_rank = True
    decodable = False

    @cached_property
    def pure(self) -> bool:  # type: ignore[override]
        return all(node.op.pure or isinstance(node.op, Input) for graph in self.subgraphs for node in graph)

    @cached_property
    def random(self) -> bool:  # type: ignore[override]
        return any(node.op.random for graph in self.subgraphs for node in graph)

    def _check_operands(self, count: int) -> None:
        for graph in self.subgraphs:
            if len(graph.inputs) != count:
                raise DiagnosticError(f"{count} operands are passed to a subgraph that takes {len(graph.inputs)}")


@fast_dataclass(eq=False)
class While(ControlFlowOp):
    """The types of the body's inputs hold in every iteration, and are those of the results."""

    condition: Graph
    body: Graph
    name = "WHILE"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    options_table = OptionsTable("WhileOptions", subgraph_fields=("condSubgraphIndex", "bodySubgraphIndex"))

    def infer(self, *initial: Node) -> TensorType:
        self._check_operands(len(initial))
        if len(self.condition.outputs) != 1 or len(self.body.outputs) != len(initial):
            raise DiagnosticError(
                f"the condition must return 1 value and the body {len(initial)}; got {len(self.condition.outputs)} "
                f"and {len(self.body.outputs)}"
            )
        return TensorType.from_results(*(node.type for node in self.body.inputs.values()))

    def execute(self, context: EvaluationContext, *initial: Array) -> Any:
        values = list(initial)
        while context.run(self.condition, values)[0].item():
            context.check_deadline()
            values = context.run(self.body, values)
        return values

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return self.condition, self.body

    def replace_subgraphs(self, *subgraphs: Graph) -> "While":
        return While(*subgraphs)


@fast_dataclass(eq=False)
class If(ControlFlowOp):
    """The first operand selects the branch, which receives the other operands."""

    then: Graph
    otherwise: Graph
    name = "IF"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    options_table = OptionsTable("IfOptions", subgraph_fields=("thenSubgraphIndex", "elseSubgraphIndex"))

    def infer(self, predicate: Node, *operands: Node) -> TensorType:
        require_dtype(predicate, [BOOL], "predicate")
        self._check_operands(len(operands))
        if len(self.then.outputs) != len(self.otherwise.outputs):
            raise DiagnosticError(
                f"the branches return different numbers of values: {len(self.then.outputs)} and "
                f"{len(self.otherwise.outputs)}"
            )
        pairs = zip(self.then.outputs.values(), self.otherwise.outputs.values())
        return TensorType.from_results(*(join_types(x.type, y.type) for x, y in pairs))

    def execute(self, context: EvaluationContext, predicate: Array, *operands: Array) -> Any:
        return context.run(self.then if predicate.item() else self.otherwise, operands)

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return self.then, self.otherwise

    def replace_subgraphs(self, *subgraphs: Graph) -> "If":
        return If(*subgraphs)


@frozen_op
class Copy(Op):
    """A RESHAPE to the shape that its operand has, which no rule removes."""

    name = "COPY"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    moves_data = any_rank = True
    foldable = False

    def infer(self, x: Node, shape: Node) -> TensorType:
        return x.type

    def evaluate(self, xp: ArrayModule, x: Array, shape: Array) -> Array:
        return x.reshape(to_ints(shape))

    def encode(self) -> Builtin:
        return Builtin("RESHAPE")
