"""The intermediate representation: immutable nodes, graphs and their types."""

from batchconv.ir.dims import Dim, Shape, SymbolicDim
from batchconv.ir.evaluation_context import ContextualOp, EvaluationContext
from batchconv.ir.graph import Graph, Model
from batchconv.ir.node import Const, GetResult, Input, Node, NoValue
from batchconv.ir.op import Builtin, Cost, Op, frozen_op
from batchconv.ir.types import DType, QuantizationParameters, TensorType

__all__ = [
    "Builtin",
    "Const",
    "ContextualOp",
    "Cost",
    "DType",
    "Dim",
    "EvaluationContext",
    "GetResult",
    "Graph",
    "Input",
    "Model",
    "NoValue",
    "Node",
    "Op",
    "QuantizationParameters",
    "Shape",
    "SymbolicDim",
    "TensorType",
    "frozen_op",
]
