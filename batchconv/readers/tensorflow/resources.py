"""The variables and tables of a model, which all its signatures share."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchconv.builder import Builder
from batchconv.diagnostics import DiagnosticError, Origin
from batchconv.interpreter import Deadline, Interpreter, InvalidValues
from batchconv.ir import Graph, Input, Node, SymbolicDim, TensorType
from batchconv.ir.types import F32, I32
from batchconv.ops.control import Copy, join_types
from batchconv.ops.shape import Bitcast, ShapeOf
from batchconv.ops.state import AssignVariable, CallOnce, Hashtable, HashtableImport, ReadVariable, VarHandle
from batchconv.readers.tensorflow.program import Program
from batchconv.readers.tensorflow.values import TABLE_PARTS, Failed, FailedDependencyError, Table, Variable
from gpu_kernels import HostArray

_INITIALIZER_TIMEOUT_SECONDS = 60


class Contents(NamedTuple):
    keys: HostArray  # a vector without duplicates
    values: HostArray


def evaluate_initializer(node: Node) -> HostArray:
    """Evaluate `node`, which must not depend on an input, even if it was too large to fold."""
    if (value := node.value) is not None:
        return value
    graph = Graph({}, {"value": node})
    if any(isinstance(x.op, Input) or not x.op.pure for x in graph):
        raise DiagnosticError("the initial value is not constant")
    try:
        return np.asarray(Interpreter(deadline=Deadline(_INITIALIZER_TIMEOUT_SECONDS)).run(graph, [])[0])
    except InvalidValues as error:
        raise DiagnosticError(f"the initial value cannot be computed: {error.reason}") from error


class Resources:
    def __init__(self, program: Program) -> None:
        self._checkpoint = program.checkpoint
        self.initialized: dict[Variable, Node | Failed] = {}  # by an init op, which overrides the checkpoint
        self.tables: dict[Table, Contents | Failed] = {}
        # The variables that some signature writes, each with a type that covers every value assigned to it so far.
        self.written: dict[Variable, TensorType | None] = {}
        self._values: dict[Variable, Node] = {}
        self._hashtables: dict[Table, tuple[Hashtable, Contents]] = {}

    def has_value(self, variable: Variable) -> bool:
        return variable in self.initialized or bool(self._checkpoint and self._checkpoint.has_value(variable.name))

    def get_initial_value(self, b: Builder, variable: Variable) -> Node | Failed:
        if variable not in self._values:
            outer, b.origin = b.origin, Origin(variable.name, variable.op)
            try:
                self._values[variable] = b.const(self._load(variable))
            except DiagnosticError as error:
                return Failed(error.to_problem(b.origin))
            except FailedDependencyError as blocked:
                return blocked.failed
            finally:
                b.origin = outer
        return self._values[variable]

    def _load(self, variable: Variable) -> HostArray:
        if isinstance(value := self.initialized.get(variable), Failed):
            raise FailedDependencyError(value)
        if value is not None:
            return evaluate_initializer(value)
        if self._checkpoint is None:
            hint = "Convert its SavedModel or checkpoint."
            raise DiagnosticError("the graph was never frozen, so this variable has no value", hint)
        return self._checkpoint.read_value(variable.name)

    def get_table_contents(self, table: Table) -> Contents:
        if table not in self.tables:
            names = [table.name + part for part in TABLE_PARTS]
            if self._checkpoint is None or not all(map(self._checkpoint.has_value, names)):
                raise DiagnosticError(f"the model has no initializer or saved value for the table {table.name!r}")
            self.tables[table] = Contents(*map(self._checkpoint.read_value, names))
        if isinstance(contents := self.tables[table], Failed):
            raise FailedDependencyError(contents)
        return contents

    def emit_hashtable(self, b: Builder, table: Table, contents: Contents) -> Node:
        """Emit the handle of `table`, and record `contents` for the initialization subgraph."""
        op = Hashtable(len(self._hashtables), contents.keys.dtype, contents.values.dtype)
        return b.emit(self._hashtables.setdefault(table, (op, contents))[0])

    def read_on_entry(self, b: Builder, variable: Variable) -> Node | Failed:
        """Emit the read of the written `variable` at the start of a call."""
        if isinstance(initial := self.get_initial_value(b, variable), Failed):
            return initial
        b.origin = Origin(variable.name, variable.op)
        type, handle = self.written[variable] or initial.type, b.emit(VarHandle(variable.name))
        if type == initial.type:
            return b.emit(ReadVariable(type), handle)
        stored = TensorType(I32 if self._is_stored_as_int32(variable) else type.dtype, (), ranked=False)
        value = b.emit(ReadVariable(stored), handle)
        if type.ranked:
            shape = b.create_node(ShapeOf(), [value], TensorType(I32, (len(type.shape),)))
            value = b.create_node(Copy(), [value, shape], type._replace(dtype=stored.dtype))
        return b.emit(Bitcast(F32), value) if self._is_stored_as_int32(variable) else value

    def write(self, b: Builder, variable: Variable, value: Node) -> Node:
        b.origin = Origin(variable.name, variable.op)
        stored = b.emit(Bitcast(I32), value) if self._is_stored_as_int32(variable) else value
        return b.emit(AssignVariable(), b.emit(VarHandle(variable.name)), stored)

    def _is_stored_as_int32(self, variable: Variable) -> bool:
        """Return whether `variable` is a resized float32, stored as int32 because XNNPACK never resizes float
        variables.
        """
        widened = self.written[variable]
        return widened is not None and widened.dtype == F32

    def record_final_value(self, b: Builder, variable: Variable, value: Any) -> None:
        """Widen the type of `variable` to cover `value`, its value at the end of a call."""
        initial = self.get_initial_value(b, variable)
        if isinstance(value, Node) and isinstance(initial, Node):
            current_type = self.written.get(variable) or initial.type
            wider = join_types(current_type, value.type)
            if _get_static_dims(wider) != _get_static_dims(current_type):
                self.written[variable] = wider

    def setup(self, b: Builder, variables: Iterable[Variable], graphs: Sequence[Graph]) -> tuple[Node, ...]:
        """Emit the initialization of `variables` and of the tables that `graphs` use, which runs before the first
        call.
        """
        effects = [self.write(b, variable, self._values[variable]) for variable in variables]
        used = {node.op for graph in graphs for node in graph.walk()} if self._hashtables else set()
        for table, (op, (keys, values)) in self._hashtables.items():
            if op in used:
                b.origin = Origin(table.name, "table")
                effects.append(b.emit(HashtableImport(), b.emit(op), b.const(keys), b.const(values)))
        return (b.emit(CallOnce(Graph({}, {}, tuple(effects)))),) if effects else ()


def _get_static_dims(type: TensorType) -> list[int | None] | None:
    return [None if isinstance(dim, SymbolicDim) else dim for dim in type.shape] if type.ranked else None
