"""Detecting uses of a TF1 TensorArray that its `flow` does not order.

TensorFlow mutates an array in place, so a read observes every earlier write. The importer propagates the contents
along the flow, which is equivalent only if the flow of a read depends on all of those writes.
"""

from collections import defaultdict
from collections.abc import Container

from batchconv.diagnostics import DiagnosticError
from batchconv.readers.tensorflow.body import Body, Function, Ref, SourceNode
from batchconv.readers.tensorflow.frames import ENTERS, EXITS, MERGES, SWITCHES

_WRITES = frozenset({"TensorArrayWriteV3", "TensorArrayScatterV3", "TensorArraySplitV3"})
_READS = frozenset({"TensorArrayReadV3", "TensorArrayGatherV3", "TensorArrayConcatV3", "TensorArraySizeV3"})
_FORWARDS_FIRST_OPERAND = frozenset({"Identity", "NextIteration", *ENTERS, *EXITS, *MERGES, *SWITCHES})
_FORWARDS_ALL_OPERANDS = frozenset({"IdentityN", "While", "StatelessWhile"})
_STALE_FLOW_HINT = "Use the array that `write` returns, as in `array = array.write(i, x)`, and export again."


def find_stale_reads(body: Body, callers: Container[str]) -> dict[str, DiagnosticError]:
    """Return an error for each node of `body` that runs after an array write but takes a flow from before it.

    An op in `callers` is assumed to both read and write each array that it passes to its functions.
    """
    if "TensorArrayV3" not in body.ops and body.ops.isdisjoint(_WRITES):
        return {}
    statements = body.sort_topologically(body.nodes, (), controls=True)
    accessed_arrays = {s.origin.name: {_resolve_array(body, s.operands[0])} for s in statements if _is_array_access(s)}
    arrays = {(name, "", 0) for name, node in body.nodes.items() if node.op == "TensorArrayV3"}.union(
        *accessed_arrays.values()
    )
    calls = [s for s in statements if s.origin.op in callers]
    accessed_arrays |= {s.origin.name: {_resolve_array(body, ref) for ref in s.operands} & arrays for s in calls}
    writers = [name for name in accessed_arrays if body.nodes[name].op not in _READS]
    bits = {name: 1 << position for position, name in enumerate(writers)}
    writes_to = defaultdict[Ref, int](int)
    for name in writers:
        for array in accessed_arrays[name]:
            writes_to[array] |= bits[name]
    preceding_writes = _compute_reaching_writes(statements, bits, flows_only=False)
    flow_writes = _compute_reaching_writes(statements, bits, flows_only=True)
    # A branch that follows a write and drops its flow invalidates the flow that the branches merge into.
    dropped = defaultdict[str, int](int)
    for (name, op), _, operands, _, _ in statements:
        for source, _, _ in operands if op in MERGES else ():
            dropped[name] |= preceding_writes[source] & ~flow_writes[source] & flow_writes[name]
    invalidated = _compute_reaching_writes(statements, dropped, flows_only=True)
    stale = {}
    for name, node_arrays in accessed_arrays.items():
        op = body.nodes[name].op
        for array in node_arrays if op not in _WRITES else ():
            missed = writes_to[array] & preceding_writes[name] & (~flow_writes[name] | invalidated[name])
            if missed and (op != "TensorArraySizeV3" or _can_grow(body, array)):
                stale[name] = _create_stale_flow_error(writers[missed.bit_length() - 1])
    return stale


def check_writes_are_returned(function: Function) -> None:
    """Raise `DiagnosticError` if `function` writes to an array parameter and does not return the flow of that write."""
    body = function.body
    if body.ops.isdisjoint(_WRITES):
        return
    returned = {
        statement.origin.name for statement in body.sort_topologically([ref[0] for ref in function.results], ())
    }
    for statement in map(body.get_statement, body.nodes):
        name, op = statement.origin
        dropped = op in _WRITES and name not in returned and statement.operands
        if dropped and _resolve_array(body, statement.operands[0])[0] in function.parameters:
            raise _create_stale_flow_error(name)


def _create_stale_flow_error(write: str) -> DiagnosticError:
    return DiagnosticError(
        f"the node depends on the TensorArray write {write!r}, but not on that write's flow", _STALE_FLOW_HINT
    )


def _is_array_access(statement: SourceNode) -> bool:
    return bool(statement.operands) and (statement.origin.op in _READS or statement.origin.op in _WRITES)


def _can_grow(body: Body, array: Ref) -> bool:
    node = body.nodes.get(array[0])
    return node is None or node.op != "TensorArrayV3" or ("dynamic_size" in node.attr and node.attr["dynamic_size"].b)


def _resolve_array(body: Body, handle: Ref) -> Ref:
    """Follow `handle` through forwarding ops to the tensor that defines it."""
    for _ in body.nodes:  # bounded, in case of a cycle
        if handle[0] not in body.nodes:
            break
        (name, op), _, operands, _, _ = body.get_statement(handle[0])
        if op in _FORWARDS_FIRST_OPERAND and operands:
            handle = operands[0]
        elif op in _FORWARDS_ALL_OPERANDS and handle[2] < len(operands):
            handle = operands[handle[2]]
        else:
            return (name, "", 0) if handle[1] == "handle" else handle
    return handle


def _compute_reaching_writes(statements: list[SourceNode], bits: dict[str, int], flows_only: bool) -> dict[str, int]:
    """Return, for each node, the union of the `bits` of its ancestors. Iterates to a fixed point because of loops."""
    reaching, outgoing = defaultdict[str, int](int), defaultdict[str, int](int, bits)
    changed = True
    while changed:
        changed = False
        for (name, op), _, operands, controls, _ in statements:
            incoming = 0
            for source in [ref[0] for ref in operands] + ([] if flows_only else controls):
                incoming |= outgoing[source]
            if incoming != reaching[name]:
                reaching[name], changed = incoming, True
                if not (flows_only and op in _READS):
                    outgoing[name] |= incoming
    return reaching
