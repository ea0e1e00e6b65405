"""Calls, loops and conditionals, in both functional form and TF1's frame form."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from batchconv.decompositions.control_flow import cond, while_loop
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.types import BOOL, STRING
from batchconv.ops.common import require_ranked
from batchconv.ops.elementwise import GREATER, LESS, NOT_EQUAL
from batchconv.readers.tensorflow.body import CALLS, Function, Ref, SourceNode, make_control_ref
from batchconv.readers.tensorflow.frames import EXITS, MERGES, SWITCHES, Conditional, Loop, make_branch_ref
from batchconv.readers.tensorflow.registry import get_attribute, handler
from batchconv.readers.tensorflow.values import Failed

if TYPE_CHECKING:
    from batchconv.readers.tensorflow.graph_importer import GraphImporter

Branch = Callable[[], Sequence[Any]]


@handler(*CALLS)
def call(walker: "GraphImporter", statement: SourceNode, operands: list[Any]) -> Any:
    return walker.call(_get_function(walker, statement, "f"), operands)


@handler("If", "StatelessIf")
def conditional(walker: "GraphImporter", statement: SourceNode, operands: list[Any]) -> Any:
    if not operands:
        raise DiagnosticError("the predicate operand is missing")
    if statement.region is not None:
        return _import_tf1_conditional(walker, statement.region, dict(zip(statement.operands, operands)))
    then_branch, else_branch = (_get_function(walker, statement, key) for key in ("then_branch", "else_branch"))
    arguments = operands[1:]
    return _emit_conditional(
        walker, operands[0], lambda: walker.call(then_branch, arguments), lambda: walker.call(else_branch, arguments)
    )


@handler("Case", "StatelessCase")
def case(walker: "GraphImporter", statement: SourceNode, operands: list[Any]) -> Any:
    """Emit a binary search over the branches. An out-of-range index selects the last branch."""
    b, branches = walker.b, [walker.program.library[f.name] for f in get_attribute(statement.definition, "branches")]
    if not operands or not branches:
        raise DiagnosticError(
            f"expected an index operand and at least 1 branch; got {len(operands)} operands and {len(branches)} "
            "branches"
        )
    index = walker.read_tensor(operands[0])
    index = b.select(b.binary(LESS, index, 0), len(branches) - 1, index)

    def select_branch(start: int, stop: int) -> Sequence[Any]:
        if stop - start == 1:
            return walker.call(branches[start], operands[1:])
        middle = (start + stop) // 2
        return _emit_conditional(
            walker,
            b.binary(LESS, index, middle),
            lambda: select_branch(start, middle),
            lambda: select_branch(middle, stop),
        )

    return select_branch(0, len(branches))


@handler("While", "StatelessWhile")
def loop(walker: "GraphImporter", statement: SourceNode, operands: list[Any]) -> Any:
    if statement.region is not None:
        return _import_tf1_loop(walker, statement.region, dict(zip(statement.operands, operands)))
    condition, body = (_get_function(walker, statement, key) for key in ("cond", "body"))
    if not len(operands) == len(body.parameters) == len(body.results) or len(condition.results) != 1:
        raise DiagnosticError(
            "the body must have one parameter and one result per operand, and the condition 1 result; got "
            f"{len(operands)} operands, {len(body.parameters)} body parameters, {len(body.results)} body results and "
            f"{len(condition.results)} condition results"
        )
    # Loop-invariant operands are not loop-carried, so that weights and axes remain constants inside the body.
    returned = [body.body.skip_identities(ref) for ref in body.results]
    carried = [i for i, name in enumerate(body.parameters) if returned[i] != (name, "", 0)]

    def insert_invariants(values: Sequence[Any]) -> list[Any]:
        values_by_index = dict(zip(carried, values))
        return [values_by_index.get(index, operand) for index, operand in enumerate(operands)]

    def run_body(values: Sequence[Any]) -> list[Any]:
        next_values = walker.call(body, insert_invariants(values))
        return [next_values[index] for index in carried]

    initial = [operands[index] for index in carried]
    return insert_invariants(
        _emit_loop(walker, lambda values: walker.call(condition, insert_invariants(values))[0], run_body, initial)
    )


@handler(*SWITCHES, outputs=("output_false", "output_true"))
def switch(walker: "GraphImporter", statement: SourceNode, operands: list[Any]) -> Any:
    """Forward the value to both outputs, since the Merge selects the branch.

    A constant predicate makes one unreachable.
    """
    if len(operands) != 2:
        raise DiagnosticError(f"expected 2 operands; got {len(operands)}")
    outputs = [operands[0], operands[0]]
    if isinstance(predicate := operands[1], Node) and predicate.scalar is not None:
        unreachable_error = DiagnosticError(
            f"an output depends on an unreachable branch: the predicate is always {predicate.scalar}"
        )
        outputs[not predicate.scalar] = Failed(unreachable_error.to_problem(statement.origin))
    return outputs


@handler(*MERGES, outputs=("output", "value_index"))
@handler(*EXITS)
def unstructured(walker: "GraphImporter", statement: SourceNode, operands: list[Any]) -> Any:
    raise DiagnosticError(
        "the node does not terminate a well-formed loop or conditional",
        "Inputs and outputs cannot be selected inside a loop.",
    )


@handler("ToBool")
def to_bool(walker: "GraphImporter", statement: SourceNode, operands: list[Any]) -> Any:
    if len(operands) != 1:
        raise DiagnosticError(f"expected 1 operand; got {len(operands)}")
    return _to_predicate(walker, operands[0])


def _get_function(walker: "GraphImporter", statement: SourceNode, key: str) -> Function:
    return walker.program.library[statement.definition.attr[key].func.name]


def _to_predicate(walker: "GraphImporter", value: Any) -> Node:
    """Convert `value` to bool as TensorFlow does: a scalar is true if nonzero, any other tensor if non-empty."""
    b, x = walker.b, walker.read_tensor(value)
    if x.rank:
        return b.binary(GREATER, b.to_scalar(b.multiply_sizes(b.get_dims(x))), 0)
    if x.dtype == BOOL:
        return x
    require_ranked(x)
    return b.emit(NOT_EQUAL, x, b.const(b"" if x.dtype == STRING else 0, x.dtype))


def _emit_conditional(walker: "GraphImporter", predicate: Any, then_branch: Branch, else_branch: Branch) -> list[Any]:
    """Emit `cond`, with the variables' values as additional results."""
    condition = _to_predicate(walker, predicate)
    if condition.is_constant:
        return list(then_branch() if condition.scalar else else_branch())
    initial_state = walker.state

    def run_branch(branch: Branch) -> list[Any]:
        walker.state = dict(initial_state)
        results = walker.read_reference_variables(branch())
        return [*(walker.state[variable] for variable in initial_state), *results]

    try:
        results = cond(walker.b, condition, lambda: run_branch(then_branch), lambda: run_branch(else_branch))
    finally:
        walker.state = initial_state
    walker.state = dict(zip(initial_state, results))
    return results[len(initial_state) :]


def _emit_loop(
    walker: "GraphImporter",
    condition: Callable[[Sequence[Any]], Any],
    body: Callable[[Sequence[Any]], Sequence[Any]],
    initial: Sequence[Any],
) -> list[Any]:
    """Emit `while_loop`, with the variables' values as additional loop-carried values."""
    initial_state, variable_count = walker.state, len(walker.state)

    def evaluate_condition(*values: Any) -> Node:
        walker.state = dict(zip(initial_state, values))
        predicate = _to_predicate(walker, condition(values[variable_count:]))
        if any(walker.state[variable] is not value for variable, value in zip(initial_state, values)):
            raise DiagnosticError("the loop condition must not write to a variable")
        return predicate

    def run_body(*values: Any) -> list[Any]:
        walker.state = dict(zip(initial_state, values))
        next_values = walker.read_reference_variables(body(values[variable_count:]))
        return [*(walker.state[variable] for variable in initial_state), *next_values]

    try:
        results = while_loop(
            walker.b, evaluate_condition, run_body, [*initial_state.values(), *walker.read_reference_variables(initial)]
        )
    finally:
        walker.state = initial_state
    walker.state = dict(zip(initial_state, results))
    return results[variable_count:]


def _bind_outputs(values: dict[str, Any]) -> dict[Ref, Any]:
    """Map each node's single output to its value, under both its GraphDef and its FunctionDef reference."""
    return {
        ref: x for name, x in values.items() for ref in ((name, "", 0), (name, "output", 0), make_control_ref(name))
    }


def _import_tf1_conditional(walker: "GraphImporter", region: Conditional, outer_values: dict[Ref, Any]) -> list[Any]:
    executed_nodes = [*region.controls, *(ref[0] for ref in outer_values)]
    bindings = outer_values | dict.fromkeys([make_branch_ref(region.predicate), *map(make_control_ref, executed_nodes)])
    merges = [(region.body.get_statement(name), sides) for name, sides in region.merges.items()]

    def run_branch(side: bool) -> list[Any]:
        values = walker.run(region.body, bindings, [merge.operands[sides[side]] for merge, sides in merges])
        return [x for value, (_, sides) in zip(values, merges) for x in (value, walker.b.ints(sides[side]))]

    return _emit_conditional(
        walker, outer_values[region.predicate], lambda: run_branch(True), lambda: run_branch(False)
    )


def _import_tf1_loop(walker: "GraphImporter", region: Loop, outer_values: dict[Ref, Any]) -> list[Any]:
    entered = {name: outer_values[ref] for name, ref in region.enters.items()}
    bindings = outer_values | _bind_outputs(entered)
    condition = (region.condition, "", 0)
    continue_bindings = _bind_outputs({region.condition: walker.b.const(True)})
    continue_bindings |= dict.fromkeys(map(make_branch_ref, list(continue_bindings)))

    def run_region(values: Sequence[Any], fetches: Sequence[Ref], extra_bindings: dict[Ref, Any]) -> list[Any]:
        return walker.run(
            region.body, bindings | _bind_outputs(dict(zip(region.merges, values))) | extra_bindings, fetches
        )

    initial = [entered[enter] for enter, _ in region.merges.values()]
    next_refs = [ref for _, ref in region.merges.values()]
    final = _emit_loop(
        walker,
        lambda xs: run_region(xs, [condition], {})[0],
        lambda xs: run_region(xs, next_refs, continue_bindings),
        initial,
    )
    by_merge = dict(zip(region.merges, final))
    return [by_merge[merge] for merge in region.exits.values()]
