"""Resource variables and TF1 reference variables. A variable that no signature writes is a constant."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from batchconv.builder import Builder
from batchconv.decompositions.scatter import scatter
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.dims import are_compatible
from batchconv.ops.common import require_ranked
from batchconv.readers.tensorflow.body import SourceNode
from batchconv.readers.tensorflow.registry import handler
from batchconv.readers.tensorflow.tensors import decode_dims
from batchconv.readers.tensorflow.values import Failed, FailedDependencyError, Variable

if TYPE_CHECKING:
    from batchconv.readers.tensorflow.graph_importer import GraphImporter

_COMBINERS = ("Update", "Add", "Sub", "Mul", "Min", "Max")


@handler("VarHandleOp", "VariableV2", "Variable")
def variable(walker: "GraphImporter", statement: SourceNode, operands: list[Any]) -> Any:
    attributes = statement.definition.attr
    dims = decode_dims(attributes["shape"].shape) if "shape" in attributes else None
    return Variable(walker.program.resource_names.resolve_name(statement, walker.call_stack), statement.origin.op, dims)


@handler("VarIsInitializedOp", "IsVariableInitialized")
def is_initialized(walker: "GraphImporter", statement: SourceNode, operands: list[Any]) -> Any:
    return walker.b.const(not any(isinstance(walker.read(operand), Failed) for operand in operands))


def _register_write_ops(*ops: str, operands: int, reads: bool, update: Callable[..., Node]) -> None:
    """Register ops that set their first operand to `update(builder, old value, *other operands)`."""

    @handler(*ops)
    def write(walker: "GraphImporter", statement: SourceNode, operand_values: list[Any]) -> Any:
        if len(operand_values) != operands:
            raise DiagnosticError(f"expected {operands} operands; got {len(operand_values)}")
        target = operand_values[0]
        if not isinstance(target, Variable):
            walker.read_tensor(target)
            raise DiagnosticError(
                "cannot write to a variable that was frozen", "Convert the SavedModel or checkpoint instead."
            )
        walker.resources.written.setdefault(target, None)
        try:
            old = walker.read_tensor(target) if reads else None
            new: Node | Failed = _apply_declared_shape(
                walker.b, target, update(walker.b, old, *map(walker.read_tensor, operand_values[1:]))
            )
        except FailedDependencyError as blocked:
            new = Failed(None, [*operand_values, blocked.failed])
        except DiagnosticError as error:
            new = Failed(error.to_problem(statement.origin))
        walker.state[target] = new
        return target if target.is_reference else []


def _apply_declared_shape(b: Builder, target: Variable, value: Node) -> Node:
    """Reshape `value` to the declared shape of `target`, if that is static and compatible."""
    require_ranked(value)
    dims = target.dims
    if dims and -1 not in dims and value.shape != dims and are_compatible(value.shape, dims):
        return b.reshape(value, dims)
    return value


def _scatter_rows(combiner: str) -> Callable[..., Node]:
    def update(b: Builder, old: Node, indices: Node, updates: Node) -> Node:
        require_ranked(indices, updates)
        if not updates.rank:
            updates = b.broadcast_to(updates, [*b.get_dims(indices), *b.get_dims(old)[1:]])
        return scatter(b, combiner, old, b.expand_dims(indices, -1), updates)

    return update


def _scatter_slices(combiner: str) -> Callable[..., Node]:
    return lambda b, old, indices, updates: scatter(b, combiner, old, indices, updates)


_register_write_ops("Assign", "AssignVariableOp", operands=2, reads=False, update=lambda b, old, value: value)
_register_write_ops("AssignAdd", "AssignAddVariableOp", operands=2, reads=True, update=Builder.add)
_register_write_ops("AssignSub", "AssignSubVariableOp", operands=2, reads=True, update=Builder.sub)
for _name in _COMBINERS:
    _register_write_ops(
        f"Scatter{_name}", f"ResourceScatter{_name}", operands=3, reads=True, update=_scatter_rows(_name.lower())
    )
    _register_write_ops(
        f"ScatterNd{_name}", f"ResourceScatterNd{_name}", operands=3, reads=True, update=_scatter_slices(_name.lower())
    )
