"""Variables and hash tables, which persist between calls. A handle is a key of `EvaluationContext.state`."""

from collections.abc import Hashable
from dataclasses import field, replace
from typing import Any

import numpy as np

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import ContextualOp, DType, EvaluationContext, Graph, Node, TensorType, frozen_op
from batchconv.ir.options_table import OptionsTable, TypeCode
from batchconv.ir.traits import ScaleConstraint
from batchconv.ir.types import I64, RESOURCE, STRING
from batchconv.ops.common import require_dtype
from gpu_kernels import Array

TABLE_TYPES = ((STRING, I64), (I64, STRING))  # the only key and value dtypes that LiteRT supports


class Stateful(ContextualOp):
    foldable = False


def _get_handle(context: EvaluationContext, key: Hashable, shape: tuple[int, ...]) -> Array:
    handle_ids = context.state.setdefault("handles", {})
    return np.full(shape, handle_ids.setdefault(key, len(handle_ids)), np.int32).view(RESOURCE)


def _get_contents(context: EvaluationContext, handle: Array) -> Any:
    if (contents := context.state.get(handle.item())) is None:
        raise DiagnosticError("a variable or table is read that has no value yet")
    return contents


@frozen_op
class CallOnce(Stateful):
    """Runs a graph before the first call. Signatures that hold equal ops share that one run."""

    graph: Graph = field(compare=False)
    key: Hashable = field(default_factory=object)
    name = "CALL_ONCE"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    options_table = OptionsTable("CallOnceOptions", subgraph_fields=("initSubgraphIndex",))
    pure = False

    def infer(self) -> TensorType:
        return TensorType.from_results()

    def execute(self, context: EvaluationContext) -> Any:
        if self not in context.state:
            context.state[self] = context.run(self.graph, [])
        return ()

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return (self.graph,)

    def replace_subgraphs(self, *subgraphs: Graph) -> "CallOnce":
        return replace(self, graph=subgraphs[0])


@frozen_op
class VarHandle(Stateful):
    shared_name: str
    container: str = ""
    name = "VAR_HANDLE"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    options_table = OptionsTable("VarHandleOptions", shared_name="sharedName", container="container")
    decodable = False

    def infer(self) -> TensorType:
        return TensorType(RESOURCE, ())

    def execute(self, context: EvaluationContext) -> Array:
        return _get_handle(context, self, ())


@frozen_op
class ReadVariable(Stateful):
    """LiteRT follows a change of shape only where `type` is a scalar or of unknown rank."""

    type: TensorType
    name = "READ_VARIABLE"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    pure = False

    def infer(self, handle: Node) -> TensorType:
        require_dtype(handle, [RESOURCE], "handle")
        return self.type

    def execute(self, context: EvaluationContext, handle: Array) -> Array:
        return _get_contents(context, handle)


@frozen_op
class AssignVariable(Stateful):
    name = "ASSIGN_VARIABLE"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    pure = False

    def infer(self, handle: Node, value: Node) -> TensorType:
        require_dtype(handle, [RESOURCE], "handle")
        return TensorType.from_results()

    def execute(self, context: EvaluationContext, handle: Array, value: Array) -> Any:
        context.state[handle.item()] = value
        return ()


@frozen_op
class Hashtable(Stateful):
    table_id: int
    key_dtype: DType
    value_dtype: DType
    name = "HASHTABLE"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    options_table = OptionsTable(
        "HashtableOptions", table_id="tableId", key_dtype=TypeCode("keyDtype"), value_dtype=TypeCode("valueDtype")
    )

    def infer(self) -> TensorType:
        if (self.key_dtype, self.value_dtype) not in TABLE_TYPES:
            raise DiagnosticError("LiteRT's tables map only strings to int64, and int64 to strings")
        return TensorType(RESOURCE, (1,))

    def execute(self, context: EvaluationContext) -> Array:
        return _get_handle(context, self, (1,))


@frozen_op
class HashtableImport(Stateful):
    """Initializes a table. Later imports are ignored, as are later values of a duplicate key."""

    name = "HASHTABLE_IMPORT"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    pure = False

    def infer(self, handle: Node, keys: Node, values: Node) -> TensorType:
        return TensorType.from_results()

    def execute(self, context: EvaluationContext, handle: Array, keys: Array, values: Array) -> Any:
        pairs = zip(keys.ravel().tolist()[::-1], values.ravel().tolist()[::-1], strict=True)
        context.state.setdefault(handle.item(), dict(pairs))
        return ()


@frozen_op
class HashtableFind(Stateful):
    name = "HASHTABLE_FIND"
    scale_constraint = ScaleConstraint.UNQUANTIZED

    def infer(self, handle: Node, keys: Node, default: Node) -> TensorType:
        return TensorType(default.dtype, keys.shape)

    def execute(self, context: EvaluationContext, handle: Array, keys: Array, default: Array) -> Array:
        table, missing = _get_contents(context, handle), default.ravel().tolist()[0]
        return context.xp.array([table.get(key, missing) for key in keys.ravel().tolist()], default.dtype).reshape(
            keys.shape
        )


@frozen_op
class HashtableSize(Stateful):
    name = "HASHTABLE_SIZE"
    scale_constraint = ScaleConstraint.UNQUANTIZED

    def infer(self, handle: Node) -> TensorType:
        return TensorType(I64, (1,))

    def execute(self, context: EvaluationContext, handle: Array) -> Array:
        return [len(_get_contents(context, handle))]
