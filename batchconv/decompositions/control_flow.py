"""Loops and branches, written as Python functions that use the same builder and may capture any node.

Carried values are nodes or tensor lists. Any other value, such as a handle, passes through and must be invariant. The
functions may be traced several times, so they must have no side effects except emitting nodes.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from batchconv.builder.array_builder import Builder, Size
from batchconv.builder.outlining import Scope
from batchconv.decompositions import tensor_list
from batchconv.decompositions.tensor_list import DenseList, UnallocatedList
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node, SymbolicDim, TensorType
from batchconv.ops.control import If, While, join_types
from batchconv.ops.elementwise import LESS

Step = Callable[[list[Node], list[Node]], tuple[Sequence[Node], Sequence[Node]]]


class Missing:
    """A value whose import failed. It propagates to every result that may equal it."""


def cond(
    b: Builder, predicate: Node, then: Callable[[], Sequence[Any]], otherwise: Callable[[], Sequence[Any]]
) -> list[Any]:
    """`then() if predicate else otherwise()`. With a constant predicate, only that branch is built."""
    if predicate.is_constant:
        return list(then() if predicate.scalar else otherwise())
    scopes, branch_results = (Scope(b), Scope(b)), []
    for scope, branch in zip(scopes, (then, otherwise)):
        with scope.enter():
            branch_results.append(list(branch()))
    if len(branch_results[0]) != len(branch_results[1]):
        raise DiagnosticError(
            f"the branches return different numbers of values: {len(branch_results[0])} and {len(branch_results[1])}"
        )
    results = list(branch_results[0])
    differing = [i for i, (x, y) in enumerate(zip(*branch_results)) if x is not y]
    for this, other in ((0, 1), (1, 0), (0, 1)):
        sources = scopes[other].find_captures(_flatten(branch_results[other]))
        with scopes[this].enter():
            for i in differing:
                branch_results[this][i] = _promote_value(b, branch_results[this][i], branch_results[other][i], sources)
    differing_results = [[branch_values[i] for i in differing] for branch_values in branch_results]
    outputs = [_flatten(branch_values) for branch_values in differing_results]
    operands = list(dict.fromkeys(x for scope, nodes in zip(scopes, outputs) for x in scope.find_captures(nodes)))
    op = If(*(scope.outline(operands, nodes) for scope, nodes in zip(scopes, outputs)))
    for i, value in zip(differing, _unflatten(differing_results[0], b.emit_results(op, predicate, *operands))):
        results[i] = (
            replace(value, declared=None)
            if _has_different_element_shapes(branch_results[0][i], branch_results[1][i])
            else value
        )
    return results


def while_loop(
    b: Builder, condition: Callable[..., Node], body: Callable[..., Sequence[Any]], initial: Sequence[Any]
) -> list[Any]:
    """`while condition(*values): values = body(*values)`. Dimensions that the body changes become unknown."""
    with Scope(b).enter():
        if condition(*initial).scalar is False:
            return list(initial)
    start = list(initial)
    types = [[_get_initial_loop_type(x.type) for x in _flatten([value])] for value in start]
    varying = set[SymbolicDim]()
    while True:
        parameters = [b.input(type) for group in types for type in group]
        values, scope = _unflatten(start, parameters), Scope(b)
        with scope.enter():
            next_values = list(body(*values))
        if len(next_values) != len(start):
            raise DiagnosticError(f"the loop body takes {len(start)} values and returns {len(next_values)}")
        outputs = _flatten(next_values)
        captures = [x for x in scope.find_captures(outputs) if x not in parameters]
        has_converged = True
        for i, (value, next_value) in enumerate(zip(values, next_values)):
            if _promote_value(b, value, next_value, ()) is not value:
                start[i] = _promote_value(b, initial[i], next_value, [*_flatten(initial), *captures])
                widened = [x.type for x in _flatten([start[i]])]
                has_converged = False
            else:
                with scope.enter():
                    next_values[i] = value if isinstance(value, Missing) else _promote_value(b, next_value, value, ())
                widened = [_widen_type(t, x.type, varying) for t, x in zip(types[i], _flatten([next_values[i]]))]
            has_converged &= widened == types[i]
            types[i] = widened
        if has_converged:
            break
    condition_scope = Scope(b)
    with condition_scope.enter():
        predicates = [condition(*values)]
    outputs = _flatten(next_values)
    captures = [
        x
        for x in dict.fromkeys([*scope.find_captures(outputs), *condition_scope.find_captures(predicates)])
        if x not in parameters
    ]
    operands = [*parameters, *captures]
    op = While(condition_scope.outline(operands, predicates), scope.outline(operands, [*outputs, *captures]))
    initial_nodes = _flatten(start)
    final_nodes = b.emit_results(op, *initial_nodes, *captures)
    result_nodes = [
        first if y is x else final for first, final, x, y in zip(initial_nodes, final_nodes, parameters, outputs)
    ]
    unchanged = [
        next_value is value and not isinstance(value, Missing) for value, next_value in zip(values, next_values)
    ]
    return [first if same else final for first, final, same in zip(initial, _unflatten(start, result_nodes), unchanged)]


def scan(
    b: Builder, step: Step, initial: Sequence[Node], sequences: Sequence[Node], reverse: bool = False
) -> tuple[list[Node], list[Node]]:
    """Run `state, outputs = step(state, items)` along the first axis of `sequences`.

    Return the final state and the stacked outputs. With `reverse`, iteration starts at the end, and each output keeps
    the index of its items.
    """
    length: Size = b.get_dim(sequences[0], 0)
    with Scope(b).enter():
        state = [b.input(x.type) for x in initial]
        examples = step(state, [b.input(x.type.replace_shape(x.shape[1:])) for x in sequences])[1]

    def run_step(count: Node, *values: Any) -> list[Any]:
        index = b.sub(b.sub(b.to_scalar(length), 1), count) if reverse else count
        state, outputs = step(list(values[: len(initial)]), [b.gather(x, index) for x in sequences])
        written = [
            tensor_list.write(b, output_list, index, y) for output_list, y in zip(values[len(initial) :], outputs)
        ]
        return [b.add(count, 1), *state, *written]

    empty_lists = [
        UnallocatedList(y.dtype, length, tuple(n if isinstance(n, int) else None for n in y.shape)) for y in examples
    ]
    limit = b.to_scalar(length)
    _, *final = while_loop(
        b, lambda count, *_: b.emit(LESS, count, limit), run_step, [b.ints(0), *initial, *empty_lists]
    )
    return final[: len(initial)], [tensor_list.stack(b, outputs) for outputs in final[len(initial) :]]


def _get_initial_loop_type(type: TensorType) -> TensorType:
    """Make zero-length dimensions symbolic: an empty initial value usually grows, and may be invalid for the body."""
    return type.replace_shape(tuple(dim or SymbolicDim.create() for dim in type.shape)) if 0 in type.shape else type


def _widen_type(assumed: TensorType, actual: TensorType, varying: set[SymbolicDim]) -> TensorType:
    """Return a type that covers `assumed` and `actual`. `varying` holds the dimensions that are already widened."""
    merged = join_types(assumed, actual)
    if not merged.ranked:
        return merged
    shape = tuple(old if old in varying else new for old, new in zip(assumed.shape, merged.shape))
    varying.update(new for old, new in zip(assumed.shape, shape) if isinstance(new, SymbolicDim) and new != old)
    return merged.replace_shape(shape)


def _promote_value(b: Builder, value: Any, other: Any, sources: Sequence[Node]) -> Any:
    """Return `value` in a representation with at least as many tensors as that of `other`, so that they can merge."""
    match value, other:
        case Missing(), _:
            return value
        case _, Missing():
            return other
        case UnallocatedList(), DenseList(items, shapes):
            return tensor_list.allocate(b, value, items.shape[1:], sources, ragged=shapes is not None)
        case DenseList(), DenseList(shapes=Node()):
            return tensor_list.to_ragged(b, value)
        case (Node(), Node()) | (DenseList(), DenseList() | UnallocatedList()):
            return value
        case UnallocatedList(), UnallocatedList() if value is not other:
            raise DiagnosticError("a run-time choice among lists to which nothing was written is unsupported")
    if value != other:
        raise DiagnosticError("a run-time choice among variables, tables or kinds of value is unsupported")
    return value


def _has_different_element_shapes(x: Any, y: Any) -> bool:
    return isinstance(x, DenseList) and isinstance(y, DenseList) and x.declared != y.declared


def _flatten(values: Sequence[Any]) -> list[Node]:
    nodes = []
    for value in values:
        parts = (value.items, value.shapes) if isinstance(value, DenseList) else (value,)
        nodes += [part for part in parts if isinstance(part, Node)]
    return nodes


def _unflatten(templates: Sequence[Any], nodes: Sequence[Node]) -> list[Any]:
    remaining = iter(nodes)

    def rebuild_value(value: Any) -> Any:
        if isinstance(value, DenseList):
            return replace(value, items=next(remaining), shapes=value.shapes and next(remaining))
        return next(remaining) if isinstance(value, Node) else value

    return [rebuild_value(value) for value in templates]
