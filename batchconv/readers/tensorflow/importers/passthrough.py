"""Ops that compute nothing at inference time."""

from typing import TYPE_CHECKING, Any

from batchconv.builder import Builder
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.dims import are_compatible, is_static
from batchconv.readers.interface import parse_shape
from batchconv.readers.tensorflow.body import SourceNode
from batchconv.readers.tensorflow.frames import ENTERS
from batchconv.readers.tensorflow.registry import handler, importer

if TYPE_CHECKING:
    from batchconv.readers.tensorflow.graph_importer import GraphImporter


@handler("Identity", "RefIdentity", "StopGradient", "PreventGradient", "GuaranteeConst", "DebugIdentityV2", "Print")
@handler("PlaceholderWithDefault", "LoopCond", "NextIteration", "RefNextIteration", *ENTERS)
def forward(walker: "GraphImporter", statement: SourceNode, operands: list[Any]) -> Any:
    """Forward a TF1 variable without reading it: TensorFlow aliases its buffer, so later writes are visible."""
    if not operands:
        raise DiagnosticError("expected at least 1 operand; got 0")
    return operands[0]


@handler("IdentityN")
def forward_all(walker: "GraphImporter", statement: SourceNode, operands: list[Any]) -> Any:
    return operands


@handler("Placeholder", "PlaceholderV2")
def reject_unfed_placeholder(walker: "GraphImporter", statement: SourceNode, operands: list[Any]) -> Any:
    hint = "Add it to --inputs, or set its value with --constant."
    raise DiagnosticError("the outputs depend on this placeholder, which is not among the inputs", hint)


@importer("Snapshot", "CheckNumerics", "CheckNumericsV2", "DeepCopy", "ReadVariableOp", any_rank=True)
def identity(b: Builder, x: Node) -> Node:
    return x


@importer("EnsureShape", any_rank=True)
def ensure_shape(b: Builder, x: Node, *, shape: tuple[int, ...] | None = None) -> Node:
    if shape is None or not x.type.ranked:
        return x
    if not are_compatible(x.shape, ensured := parse_shape(shape)):
        raise DiagnosticError(f"{x.type} does not have the shape {list(ensured)}")
    return b.reshape(x, ensured) if is_static(ensured) and x.shape != ensured else x
