"""Inlining function calls, so that a tensor inside a function can be named as an input or output."""

from batchconv.diagnostics import DiagnosticError, Origin
from batchconv.readers.tensorflow.body import CALLS, Body, Function, Library, Ref, SourceNode
from batchconv.readers.tensorflow.registry import IMPORTERS, OUTPUT_NAMES
from batchconv.readers.tensorflow.schedule import Scheduler

_MAX_INLINE_DEPTH = 32
_SINGLE_OUTPUT_NAMES = ("output", "y")  # the output names of nearly all single-result ops


def inline_calls(body: Body, library: Library, roots: list[str]) -> Body:
    """Return `body` with each call that `roots` need inlined, prefixed by the call's name as in TensorFlow."""
    scheduler, statements = Scheduler(library), dict[str, SourceNode]()
    reached = body.sort_topologically(roots, (), controls=True)
    pending = [(statement, tuple[str, ...]()) for statement in reached if statement.origin.op in CALLS]
    while pending:
        call, callers = pending.pop()
        try:
            function = library[call.definition.attr["f"].func.name]
            scheduler.check_size(function.name)
        except DiagnosticError:
            continue  # the call is not inlined, and the import reports the error
        names = [f"{call.origin.name}/{name}" for name in function.body.nodes]
        has_name_collision = any(name in body.nodes or name in statements for name in names)
        if (
            has_name_collision
            or function.name in callers
            or (function.implements and function.implements.name)
            or len(callers) > _MAX_INLINE_DEPTH
            or len(call.operands) != len(function.parameters)
        ):
            continue
        for statement in _inline_call(call, function):
            statements[statement.origin.name] = statement
            if statement.origin.op in CALLS:
                pending.append((statement, (*callers, function.name)))
    return body.replace_statements(statements) if statements else body


def _inline_call(call: SourceNode, function: Function) -> list[SourceNode]:
    prefix, arguments = call.origin.name + "/", dict(zip(function.parameters, call.operands))

    def remap_ref(ref: Ref) -> Ref:
        name, output, index = ref
        if name in arguments and not output:
            return arguments[name]
        op = function.body.nodes[name].op if name in function.body.nodes else ""
        has_named_outputs = OUTPUT_NAMES.get(op) or not (
            op in IMPORTERS or op in OUTPUT_NAMES or output in _SINGLE_OUTPUT_NAMES
        )
        return prefix + name, output if has_named_outputs else "", index

    def remap_statement(statement: SourceNode) -> SourceNode:
        controls = [*(prefix + name for name in statement.controls), *call.controls]
        origin = Origin(prefix + statement.origin.name, statement.origin.op)
        return SourceNode(origin, statement.definition, list(map(remap_ref, statement.operands)), controls)

    results, controls = list(map(remap_ref, function.results)), [prefix + name for name in function.control_results]
    inside = [remap_statement(function.body.get_statement(name)) for name in function.body.nodes]
    return [*inside, SourceNode(Origin(call.origin.name, "IdentityN"), call.definition, results, controls)]
