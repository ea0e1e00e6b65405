"""Finding the checkpoint value of each variable. Names are unreliable, so this traces the ops that the loader runs."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError

from batchconv.builder import Context
from batchconv.diagnostics import DiagnosticError
from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.readers.tensorflow import messages_pb2 as pb
from batchconv.readers.tensorflow.body import CALLS, Body, Library, Ref, SourceNode, parse_ref
from batchconv.readers.tensorflow.bundle import Bundle
from batchconv.readers.tensorflow.values import TABLE_PARTS
from gpu_kernels import HostArray

_OBJECT_GRAPH = b"_CHECKPOINTABLE_OBJECT_GRAPH"
_MAX_RESTORE_DEPTH = 16


class SavedTensor(NamedTuple):
    key: bytes
    slice_spec: str = ""


@fast_dataclass(frozen=False, eq=False)
class Checkpoint:
    meta_graph: pb.MetaGraphDef
    body: Body
    library: Library
    prefix: Path
    context: Context

    def read_value(self, variable: str) -> HostArray:
        """Return the saved value of `variable`, the name of a node of the top-level graph."""
        if (saved := self._captured.get(variable) or self._restored.get(variable)) is None:
            raise DiagnosticError("the checkpoint holds no value for this variable")
        return self.bundle.read(*saved)

    def has_value(self, variable: str) -> bool:
        return variable in self._captured or variable in self._restored

    @cached_property
    def _bundle_or_error(self) -> Bundle | DiagnosticError:
        try:
            return Bundle(self.prefix, self.context)
        except DiagnosticError as error:  # cached, so that each variable does not reopen the bundle
            return error

    @property
    def bundle(self) -> Bundle:
        if isinstance(self._bundle_or_error, DiagnosticError):
            raise DiagnosticError(self._bundle_or_error.reason, self._bundle_or_error.hint)
        return self._bundle_or_error

    @cached_property
    def _captured(self) -> dict[str, SavedTensor]:
        """The saved values of TF2 variables. The last operands of a call are the objects that its function captured."""
        functions = self.meta_graph.object_graph_def.concrete_functions
        if not functions or _OBJECT_GRAPH not in self.bundle:
            return {}
        try:
            objects = pb.TrackableObjectGraph.FromString(self.bundle.read(_OBJECT_GRAPH).item()).nodes
        except (DecodeError, TypeError, ValueError) as error:
            raise DiagnosticError("the checkpoint's object graph is damaged") from error
        captured = {}
        for name, node in self.body.nodes.items():
            if node.op in CALLS and (function := node.attr["f"].func.name) in functions:
                operands = self.body.get_statement(name).operands
                for ref, identifier in zip(reversed(operands), reversed(functions[function].bound_inputs)):
                    for attribute in objects[identifier].attributes if 0 <= identifier < len(objects) else ():
                        if attribute.name == "VARIABLE_VALUE":
                            captured[ref[0]] = SavedTensor(attribute.checkpoint_key.encode())
        return captured

    @cached_property
    def _restored(self) -> dict[str, SavedTensor]:
        """The saved values that the restore op assigns, each from one result of a RestoreV2."""
        root = parse_ref(self.meta_graph.saver_def.restore_op_name)[0]
        return dict(self._iterate_assignments(self.body, [root], None, 0))

    def _iterate_assignments(
        self, body: Body, roots: list[str], arguments: dict[str, str] | None, depth: int
    ) -> Iterator[tuple[str, SavedTensor]]:
        def resolve_variable(ref: Ref) -> str:
            name = body.skip_identities(ref)[0]
            return name if arguments is None else arguments.get(name, "")

        for (_, op), node, operands, *_ in body.sort_topologically(roots, (), controls=True):
            if op in CALLS and depth < _MAX_RESTORE_DEPTH:
                function = self.library[node.attr["f"].func.name]
                inner = [*function.control_results, *(ref[0] for ref in function.results)]
                bound = dict(zip(function.parameters, map(resolve_variable, operands)))
                yield from self._iterate_assignments(function.body, inner, bound, depth + 1)
            elif op in ("Assign", "AssignVariableOp") and len(operands) == 2:
                if saved := _find_saved_tensor(body, operands[1]):
                    yield resolve_variable(operands[0]), saved
            elif op in ("LookupTableImport", "LookupTableImportV2") and len(operands) == 3:
                for part, ref in zip(TABLE_PARTS, operands[1:]):
                    if saved := _find_saved_tensor(body, ref):
                        yield resolve_variable(operands[0]) + part, saved


def _find_saved_tensor(body: Body, ref: Ref) -> SavedTensor | None:
    name, _, index = body.skip_identities(ref)
    if name not in body.nodes or (restore := body.get_statement(name)).origin.op != "RestoreV2":
        return None
    key, spec = (_get_operand_string(body, restore, operand, index) for operand in (1, 2))
    return SavedTensor(key, spec.decode(errors="replace"))


def _get_operand_string(body: Body, restore: SourceNode, operand: int, index: int) -> bytes:
    if len(restore.operands) != 3 or restore.operands[operand][0] not in body.nodes:
        raise DiagnosticError(f"the restore op {restore.origin.name!r} is malformed")
    strings = body.nodes[restore.operands[operand][0]].attr["value"].tensor.string_val
    return strings[min(index, len(strings) - 1)] if strings else b""
