"""Selecting the nodes of a body that must be imported, and their order."""

from collections.abc import Container, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from batchconv.diagnostics import DiagnosticError
from batchconv.readers.tensorflow import messages_pb2 as pb
from batchconv.readers.tensorflow.array_flows import find_stale_reads
from batchconv.readers.tensorflow.body import CALLS, Body, Library, Ref, SourceNode
from batchconv.readers.tensorflow.frames import MERGES, recover_control_flow
from batchconv.readers.tensorflow.registry import OUTPUT_NAMES

MAX_CALL_DEPTH = 100
MAX_STATEMENTS = 1_000_000
TOO_LARGE_MESSAGE = f"with calls and loops expanded, the graph has more than {MAX_STATEMENTS:,} nodes"
TABLE_INITIALIZERS = ("InitializeTable", "LookupTableImport")
_OPTIMIZERS = ("Apply", "SparseApply", "SdcaShrinkL1")
_WRITERS = ("Assign", "StridedSliceAssign", "Scatter", "Resource", "CountUpTo", "DestroyResource", "RngSkip")
_TABLE_WRITERS = ("LookupTableInsert", "LookupTableRemove", *TABLE_INITIALIZERS)
_READ_ONLY_OPS = frozenset({"ScatterNd", "ScatterNdNonAliasingAdd", "ResourceGather", "ResourceGatherNd"})
_HANDLE = "VarHandleOp"
_LOGGING = ("Summary", "SummaryWriter")
_FUNCTION_CALLING_OPS = frozenset({*CALLS, "While", "StatelessWhile", "If", "StatelessIf", "Case", "StatelessCase"})


@cache
def is_state_write(op: str) -> bool:
    return op.startswith((*_WRITERS, *_OPTIMIZERS, *_TABLE_WRITERS)) and op not in _READ_ONLY_OPS


def _has_handle_operand(body: Body, statement: SourceNode) -> bool:
    producers = (body.skip_identities(ref)[0] for ref in statement.operands)
    return any(name in body.handles or (name in body.nodes and body.nodes[name].op == _HANDLE) for name in producers)


class _Summary(NamedTuple):
    """The properties of a function, including its transitive callees."""

    writes: bool
    size: int


class Scheduler:
    def __init__(self, library: Library) -> None:
        self._library = library
        self._summaries: dict[str, _Summary] = {}
        self._unknown_writer_cache: dict[Body, set[str]] = {}
        self._stale_reads: dict[Body, dict[str, DiagnosticError]] = {}

    def find_ordering_errors(self, body: Body) -> dict[str, DiagnosticError]:
        """Return an error for each node of `body` that depends on an execution order which `plan` cannot preserve."""
        if body not in self._stale_reads:
            self._stale_reads[body] = find_stale_reads(body, self._find_calling_ops(body))
        return self._stale_reads[body]

    def check_size(self, function: str) -> None:
        if self._summarize_function(function).size > MAX_STATEMENTS:
            raise DiagnosticError(TOO_LARGE_MESSAGE)

    def plan(
        self, body: Body, bindings: Container[Ref], roots: Sequence[str], controls: Sequence[str]
    ) -> tuple[list[SourceNode], set[str]]:
        """Return the statements in execution order, and the names of those that change state.

        Control edges are followed only if they lead to a state change, so assertions and print ops are dropped.
        """
        unknown = self._find_unknown_writers(body)
        if not MERGES.isdisjoint(body.ops):
            body = recover_control_flow(body, [*roots, *controls], bindings)
        if not unknown and not any(
            is_state_write(op) or op in _FUNCTION_CALLING_OPS or op in self._library for op in body.ops
        ):
            return body.sort_topologically(roots, bindings), set()
        ordered = body.sort_topologically([*roots, *controls], bindings, controls=True)
        effects = [statement.origin.name for statement in ordered if self._has_write_effect(statement, unknown)]
        needed = body.sort_topologically([*roots, *effects], bindings)
        if effects:
            names = {statement.origin.name for statement in needed}
            needed = [statement for statement in ordered if statement.origin.name in names]
        return needed, set(effects)

    def _find_unknown_writers(self, body: Body) -> set[str]:
        """Return the nodes with an unknown op and a resource operand. Dropping one could lose a write."""
        if body not in self._unknown_writer_cache:
            ops: Iterable[str] = body.ops if body.handles or _HANDLE in body.ops else ()
            # Looking up an op imports modules, so that check is last.
            ops = {op for op in ops if not (op in OUTPUT_NAMES.loaded or op in self._library or op.endswith(_LOGGING))}
            statements = (
                [body.get_statement(name) for name, node in body.nodes.items() if node.op in ops] if ops else []
            )
            origins = [statement.origin for statement in statements if _has_handle_operand(body, statement)]
            self._unknown_writer_cache[body] = {origin.name for origin in origins if origin.op not in OUTPUT_NAMES}
        return self._unknown_writer_cache[body]

    def _has_write_effect(self, statement: SourceNode, unknown: Container[str]) -> bool:
        if statement.origin.name in unknown:
            return True
        if statement.region is not None:
            return any(self._has_write_effect(inner, unknown) for inner in statement.region.inside.values())
        op = statement.origin.op
        return is_state_write(op) or any(
            self._summarize_function(name).writes for name in self._get_callees(op, statement.definition)
        )

    def _find_calling_ops(self, body: Body) -> set[str]:
        return {op for op in body.ops if op in _FUNCTION_CALLING_OPS or op in self._library}

    def _get_callees(self, op: str, node: pb.NodeDef) -> list[str]:
        if op not in _FUNCTION_CALLING_OPS:
            return [op] if op in self._library else []
        named = [function.name for value in node.attr.values() for function in (value.func, *value.list.func)]
        return [name for name in named if name in self._library]

    def _summarize_function(self, function: str, depth: int = 0) -> _Summary:
        if depth > MAX_CALL_DEPTH:  # rejected during import
            return _Summary(True, 0)
        if function not in self._summaries:
            self._summaries[function] = _Summary(False, 0)  # terminates recursion
            body = self._library[function].body
            parts = [
                _Summary(any(map(is_state_write, body.ops)) or bool(self._find_unknown_writers(body)), len(body.nodes))
            ]
            if callers := self._find_calling_ops(body):
                calls = [node for node in body.nodes.values() if node.op in callers]
                parts += [
                    self._summarize_function(name, depth + 1)
                    for node in calls
                    for name in self._get_callees(node.op, node)
                ]
            self._summaries[function] = _Summary(any(p.writes for p in parts), sum(p.size for p in parts))
        return self._summaries[function]
