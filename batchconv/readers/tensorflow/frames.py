"""Recovering the loops and conditionals that a TF1 graph encodes with Enter, Switch, Merge and Exit.

Each outermost region becomes a single statement, whose operands are the tensors that it captures. Nested regions are
recovered in the same way when the enclosing region is imported.
"""

from collections.abc import Container, Iterable, Sequence
from dataclasses import field

from batchconv.diagnostics import Origin
from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.readers.tensorflow.body import Body, Ref, SourceNode, make_control_ref

MERGES = frozenset({"Merge", "RefMerge"})
SWITCHES = frozenset({"Switch", "RefSwitch"})
ENTERS = frozenset({"Enter", "RefEnter"})
EXITS = frozenset({"Exit", "RefExit"})
_DUPLICABLE_OPS = frozenset({"Identity", "Const", *SWITCHES})

type Guard = frozenset[tuple[Ref, bool]]  # the predicate values under which a node runs
_ALWAYS: Guard = frozenset()


def make_branch_ref(predicate: Ref) -> Ref:
    """Return the key that, among bound tensors, marks the import as being inside a branch of `predicate`."""
    return predicate[0], f"?{predicate[1]}", predicate[2]


@fast_dataclass(frozen=False, eq=False)
class Region:
    body: Body
    inside: dict[str, SourceNode] = field(default_factory=dict)
    operands: dict[Ref, None] = field(default_factory=dict)
    controls: dict[str, None] = field(default_factory=dict)


@fast_dataclass(frozen=False, eq=False)
class Loop(Region):
    condition: str = ""  # the LoopCond node
    frame: bytes = b""
    enters: dict[str, Ref] = field(default_factory=dict)  # Enter name -> its operand
    merges: dict[str, tuple[str, Ref]] = field(default_factory=dict)  # Merge name -> (Enter name, next value)
    exits: dict[str, str] = field(default_factory=dict)  # Exit name -> Merge name of its loop variable


@fast_dataclass(frozen=False, eq=False)
class Conditional(Region):
    predicate: Ref = ("", "", 0)
    merges: dict[str, tuple[int, int]] = field(default_factory=dict)  # Merge name -> operand indices for (false, true)


def recover_control_flow(body: Body, roots: Sequence[str], bindings: Container[Ref]) -> Body:
    """Return `body` with the Exits and Merges that `roots` need replaced.

    Malformed ones remain, and are rejected later.
    """
    collapsed = _collapse_regions(body, _find_loops(body, roots, bindings)) if body.ops & EXITS else body
    statements = collapsed.sort_topologically(roots, bindings, controls=True)
    if not any(statement.origin.op in MERGES for statement in statements):
        return collapsed
    return _ConditionalFinder(body, collapsed, bindings).recover_conditionals(statements, roots)


def _collapse_regions(body: Body, regions: Iterable[Loop | Conditional]) -> Body:
    """Collapse `regions`. The first member of each computes all results: one per Exit, or two per Merge."""
    statements = {}
    for region in regions:
        members, width, op = (region.exits, 1, "While") if isinstance(region, Loop) else (region.merges, 2, "If")
        leader = next(iter(members))
        for position, name in enumerate(members):
            results = [(leader, "", position * width + offset) for offset in range(width)]
            statements[name] = SourceNode(Origin(name, "IdentityN"), body.nodes[name], results, [])
        operands, controls = list(region.operands), list(region.controls)
        statements[leader] = SourceNode(Origin(leader, op), body.nodes[leader], operands, controls, region)
    return body.replace_statements(statements) if statements else body


def _get_predecessors(statement: SourceNode, bindings: Container[Ref]) -> list[str]:
    data = [ref[0] for ref in statement.operands if ref not in bindings]
    return data + [name for name in statement.controls if make_control_ref(name) not in bindings]


def _find_producer(body: Body, ref: Ref, ops: Container[str]) -> SourceNode | None:
    name = body.skip_identities(ref)[0]
    return body.get_statement(name) if name in body.nodes and body.nodes[name].op in ops else None


def _match_loop_variable(body: Body, merge: SourceNode) -> tuple[SourceNode, Ref] | None:
    """Return the Enter and the next value of `merge`, or None if it does not carry a loop variable."""
    if merge.origin.op in MERGES and len(merge.operands) == 2:
        for first, second in (merge.operands, merge.operands[::-1]):
            enter = _find_producer(body, first, ENTERS)
            if enter and _find_producer(body, second, ("NextIteration", "RefNextIteration")):
                return enter, second
    return None


def _get_frame_name(enter: SourceNode) -> bytes:
    return enter.definition.attr["frame_name"].s


def _find_loops(body: Body, roots: Sequence[str], bindings: Container[Ref]) -> list[Loop]:
    loops: dict[str, Loop] = {}
    visited, pending = set[str](), list(roots)
    while pending:
        if (name := pending.pop()) in visited or name not in body.nodes:
            continue
        visited.add(name)
        statement = body.get_statement(name)
        if statement.origin.op not in EXITS:
            pending += _get_predecessors(statement, bindings)
            continue
        switch = _find_producer(body, statement.operands[0], SWITCHES) if statement.operands else None
        if switch is None or len(switch.operands) != 2:
            continue
        merge, condition = (
            _find_producer(body, switch.operands[0], MERGES),
            _find_producer(body, switch.operands[1], ["LoopCond"]),
        )
        if merge and condition and (variable := _match_loop_variable(body, merge)):
            key = condition.origin.name
            loop = loops.setdefault(key, Loop(body, condition=key, frame=_get_frame_name(variable[0])))
            loop.exits[name] = merge.origin.name
            pending += _extend_loop(loop, name, bindings)
    return list(loops.values())


def _extend_loop(loop: Loop, exit: str, bindings: Container[Ref]) -> list[str]:
    """Add the ancestors of `exit` to `loop`, and return the nodes outside the loop that they depend on."""
    body, outside, pending = loop.body, [], [exit]
    while pending:
        if (name := pending.pop()) in loop.inside or name not in body.nodes:
            continue
        statement = loop.inside[name] = body.get_statement(name)
        loop.operands.update((ref, None) for ref in statement.operands if ref in bindings)
        if statement.origin.op in ENTERS and _get_frame_name(statement) == loop.frame and statement.operands:
            loop.enters[name] = statement.operands[0]
            loop.operands[statement.operands[0]] = None
            loop.controls.update(dict.fromkeys(statement.controls))
            outside += _get_predecessors(statement, bindings)
            continue
        if (variable := _match_loop_variable(body, statement)) and _get_frame_name(variable[0]) == loop.frame:
            loop.merges[name] = variable[0].origin.name, variable[1]
        pending += _get_predecessors(statement, bindings)
    return outside


class _ConditionalFinder:
    def __init__(self, original: Body, body: Body, bindings: Container[Ref]) -> None:
        self._original, self._body, self._bindings = original, body, bindings
        self._guards: dict[str, Guard] = {}
        self._switches: dict[str, Ref] = {}  # Switch name -> predicate
        self._merge_branches: dict[str, tuple[Ref, int, int]] = {}  # Merge name -> (predicate, false index, true index)
        self._trivial_merges: dict[str, SourceNode] = {}  # Merges with only one reachable operand
        self._owners: dict[tuple[str, Ref], Conditional] = {}

    def recover_conditionals(self, statements: Sequence[SourceNode], roots: Sequence[str]) -> Body:
        for statement in statements:
            self._guards[statement.origin.name] = self._compute_guard(statement)
        needed, conditionals = set(roots), dict[Conditional, None]()
        for statement in reversed(statements):
            if (name := statement.origin.name) in needed:
                if name in self._merge_branches:
                    conditional = self._build_conditional(statement, conditionals)
                    statement = statement._replace(operands=[*conditional.operands], controls=[*conditional.controls])
                needed.update(_get_predecessors(statement, self._bindings))
        return _collapse_regions(self._body.replace_statements(self._trivial_merges), conditionals)

    def _get_tensor_guard(self, ref: Ref) -> Guard:
        guard = _ALWAYS if ref in self._bindings else self._guards.get(ref[0], _ALWAYS)
        if ref[0] in self._switches and ref not in self._bindings:
            return guard | {(self._switches[ref[0]], ref[2] == 1 or ref[1] == "output_true")}
        return guard

    def _compute_guard(self, statement: SourceNode) -> Guard:
        (name, op), _, operands, controls, _ = statement
        guards = [self._get_tensor_guard(ref) for ref in operands]
        if op in SWITCHES and len(operands) == 2:
            predicate = self._body.skip_identities(operands[1], self._bindings)
            if make_branch_ref(predicate) not in self._bindings:
                self._switches[name] = predicate
        elif op in MERGES:
            guards = [self._compute_merge_guard(statement, guards)]
        return _ALWAYS.union(*guards, *(self._guards.get(control, _ALWAYS) for control in controls))

    def _compute_merge_guard(self, merge: SourceNode, guards: list[Guard]) -> Guard:
        name = merge.origin.name
        reachable = [i for i, guard in enumerate(guards) if not any((p, not value) in guard for p, value in guard)]
        if len(reachable) == 1:
            self._trivial_merges[name] = merge._replace(
                origin=Origin(name, "Identity"), operands=[merge.operands[reachable[0]]]
            )
            return guards[reachable[0]]
        if len(reachable) != 2:
            return _ALWAYS
        first, second = (guards[position] for position in reachable)
        complementary = sorted((p, value) for p, value in first if (p, not value) in second)
        # Tools that strip control edges leave a branch's constant unguarded. It then belongs to the opposite branch.
        implied = [*(first - second), *((p, not value) for p, value in second - first)]
        if complementary or len(implied) == 1:
            predicate, value = (complementary or implied)[0]
            self._merge_branches[name] = (
                predicate,
                *((reachable[1], reachable[0]) if value else (reachable[0], reachable[1])),
            )
        resolved = {p for p, _ in complementary or implied}
        return frozenset(term for term in first | second if term[0] not in resolved)

    def _build_conditional(self, merge: SourceNode, conditionals: dict[Conditional, None]) -> Conditional:
        """Build the conditional of `merge`. Conditionals that share nodes are merged, so that no node runs twice."""
        predicate, if_false, if_true = self._merge_branches[merge.origin.name]
        merges = {merge.origin.name: (if_false, if_true)}
        conditional = Conditional(self._original, operands={predicate: None}, predicate=predicate, merges=merges)
        conditionals[conditional] = None
        pending = [merge]
        while pending:
            statement = pending.pop()
            conditional.operands.update(
                (ref, None) for ref in statement.operands if not self._is_guarded_by(ref, predicate)
            )
            conditional.controls.update(
                (c, None) for c in statement.controls if not self._is_guarded_by(make_control_ref(c), predicate)
            )
            for name in _get_predecessors(statement, self._bindings):
                if name not in conditional.inside and self._is_guarded_by(make_control_ref(name), predicate):
                    if other := self._owners.get((name, predicate)):
                        self._merge_conditionals(conditional, other)
                        del conditionals[other]
                    else:
                        pending.append(self._body.get_statement(name))
                        self._add_statement(conditional, pending[-1])
        return conditional

    def _is_guarded_by(self, ref: Ref, predicate: Ref) -> bool:
        guard = self._guards.get(ref[0], _ALWAYS)
        guarded = (predicate, True) in guard or (predicate, False) in guard or self._switches.get(ref[0]) == predicate
        return guarded and ref not in self._bindings

    def _add_statement(self, conditional: Conditional, statement: SourceNode) -> None:
        name, op = statement.origin
        conditional.inside[name] = statement
        if op not in _DUPLICABLE_OPS:
            self._owners[name, conditional.predicate] = conditional

    def _merge_conditionals(self, conditional: Conditional, other: Conditional) -> None:
        conditional.merges.update(other.merges)
        conditional.operands.update(other.operands)
        conditional.controls.update(other.controls)
        for statement in other.inside.values():
            self._add_statement(conditional, statement)
