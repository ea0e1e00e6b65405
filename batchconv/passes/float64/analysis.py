"""Finding the float64 ops for which float32 arithmetic can lose more than the rounding of the result."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from batchconv.diagnostics import Problem, format_names
from batchconv.ir import GetResult, Graph, Node
from batchconv.ir.types import C128, F64, FLOATS, RESULTS
from batchconv.ops import elementwise as ops
from batchconv.ops.complex import ComplexToReal
from batchconv.ops.control import If, While
from batchconv.ops.custom import ForeignOp
from batchconv.ops.narrowing import Narrow
from batchconv.ops.opaque import Opaque
from batchconv.ops.reduce import MEAN, REDUCE_MAX, REDUCE_MIN, SUM, TopK
from batchconv.ops.sequence import Cumsum
from batchconv.ops.shape import ShapeOf
from batchconv.ops.state import Stateful
from batchconv.passes.float64 import error_bounds
from batchconv.passes.float64.bit_patterns import has_exact_form, is_data_movement
from batchconv.passes.float64.error_bounds import FLOAT32_MAX, MAX_ERROR, Bounds, make_result_bounds
from batchconv.targets import LITERT

_HINT = (
    "If float32 is accurate enough for this model's data, pass --allow-float64-narrowing, "
    "or pass --recorded with inputs and outputs that show it."
)
_WIDE_DTYPES = (F64, C128)
_MAX_SCANNED_ELEMENTS = 1 << 20
_MAX_OUTPUT = FLOAT32_MAX * 2**16  # scaling a float32 value by a moderate constant stays below this
_KERNEL_ERROR = 4  # of a transcendental function in float32


class PrecisionLoss(NamedTuple):
    problem: Problem
    outputs: frozenset[str] | None  # those that depend on the op; None if a variable does


class _Value(NamedTuple):
    """The analysis's state for one node. An op with several results has `results`."""

    bounds: Bounds | None = None  # None after a reported loss, so that one cause is reported once
    inputs: frozenset[str] = frozenset()  # the model's inputs that the node depends on
    problems: frozenset[Problem] = frozenset()  # of the node and of all that it depends on
    results: Sequence["_Value"] = ()


def find_precision_losses(graph: Graph) -> list[PrecisionLoss]:
    """The ops of a signature, and of its nested graphs, that may not be narrowed by default."""
    inputs = [_Value(error_bounds.compute_dtype_bounds(x.dtype), frozenset({name})) for name, x in graph.inputs.items()]
    values = _analyze_graph(graph, inputs)
    in_state = frozenset[Problem]().union(*(values[node].problems for node in (*graph.setup, *graph.effects)))
    outputs: dict[Problem, set[str]] = {problem: set() for problem in in_state}
    for name, node in graph.outputs.items():
        for problem in _check_output(node, values[node]).problems:
            outputs.setdefault(problem, set()).add(name)
    return [PrecisionLoss(p, None if p in in_state else frozenset(outputs[p])) for p in sorted(outputs)]


def _check_output(node: Node, value: _Value) -> _Value:
    """A float64 output such as `exp(x)` may be far beyond float32's range for ordinary inputs."""
    if node.dtype == F64 and value.bounds and not value.bounds.is_exact and value.bounds.max_magnitude > _MAX_OUTPUT:
        return _report(node, value, f"float64 {node.op.name}")
    return value


def _analyze_graph(graph: Graph, inputs: Sequence[_Value]) -> dict[Node, _Value]:
    values = dict(zip(graph.inputs.values(), inputs, strict=True))
    for node in graph:
        if node not in values:
            values[node] = _analyze_node(node, [values[x] for x in node.inputs])
    return values


def _analyze_nested_graph(graph: Graph, inputs: Sequence[_Value]) -> tuple[list[_Value], list[_Value]]:
    """The values of the graph's outputs, and those of its effects."""
    values = _analyze_graph(graph, inputs)
    return [values[node] for node in graph.outputs.values()], [values[node] for node in graph.effects]


def _merge(values: Sequence[_Value], bounds: Bounds | None = None) -> _Value:
    inputs = frozenset[str]().union(*(value.inputs for value in values))
    return _Value(bounds, inputs, frozenset[Problem]().union(*(value.problems for value in values)))


def _report(node: Node, value: _Value, subject: str) -> _Value:
    noun = "inputs" if len(value.inputs) > 1 else "input"
    dependence = f", which depends on the {noun} {format_names(sorted(value.inputs))}," if value.inputs else ""
    reason = f"{subject}{dependence} would be computed in float32, which can lose more than the rounding of the result"
    return value._replace(bounds=None, problems=value.problems | {Problem(node.origin, reason, _HINT)})


def _analyze_node(node: Node, operands: list[_Value]) -> _Value:
    op = node.op
    if isinstance(op, GetResult) and operands[0].results:
        return operands[0].results[op.index]
    if isinstance(op, If):
        return _analyze_branches(op, operands)
    if isinstance(op, While):
        return _analyze_loop(node, op, operands)
    value = _merge(operands)
    for graph in op.subgraphs:  # the initializer of variables
        outputs, effects = _analyze_nested_graph(graph, [])
        value = _merge([value, *outputs, *effects])
    if isinstance(op, Narrow):
        return value if value.problems else _report(node, value, "float64 arithmetic")
    wide = [operand.bounds for x, operand in zip(node.inputs, operands) if x.dtype in _WIDE_DTYPES]
    if None in wide:
        return value._replace(
            bounds=None if node.dtype in (*_WIDE_DTYPES, RESULTS) else _compute_source_bounds(node, [])
        )
    if not wide or isinstance(op, ShapeOf):
        if isinstance(op, GetResult) and node.dtype in _WIDE_DTYPES:
            return operands[0]
        return value._replace(bounds=_compute_source_bounds(node, operands))
    bounds = _compute_op_bounds(node, [x for x in wide if x is not None])
    if bounds is None or bounds.error > MAX_ERROR:
        return _report(node, value, f"float64 {op.name}")
    return value._replace(bounds=bounds if node.dtype in (*_WIDE_DTYPES, RESULTS) else _compute_source_bounds(node, []))


def _compute_source_bounds(node: Node, operands: list[_Value]) -> Bounds:
    """The bounds of a node that is not computed from float64 values."""
    if node.dtype == F64 and node.constant_data is not None and node.constant_data.size <= _MAX_SCANNED_ELEMENTS:
        return error_bounds.compute_constant_bounds(np.asarray(node.value))
    if isinstance(node.op, ops.Cast) and operands and np.can_cast(node.inputs[0].dtype, node.dtype):
        return operands[0].bounds or error_bounds.compute_dtype_bounds(node.inputs[0].dtype)
    if isinstance(node.op, ops.Cast) and node.dtype in _WIDE_DTYPES:
        return error_bounds.compute_dtype_bounds(node.inputs[0].dtype)
    return error_bounds.compute_dtype_bounds(node.dtype)


def _analyze_branches(op: If, operands: list[_Value]) -> _Value:
    (then, then_effects), (otherwise, other_effects) = (_analyze_nested_graph(g, operands[1:]) for g in op.subgraphs)
    results = [
        _merge([operands[0], x, y], x.bounds and y.bounds and error_bounds.join([x.bounds, y.bounds]))
        for x, y in zip(then, otherwise)
    ]
    return _merge([*results, *then_effects, *other_effects])._replace(results=results)


def _analyze_loop(node: Node, op: While, operands: list[_Value]) -> _Value:
    """A loop variable is arbitrary unless the body leaves it unchanged, and must be exact, since errors accumulate."""
    variables = list(zip(op.body.inputs.values(), op.body.outputs.values()))
    merged = _merge(operands)
    inputs = [
        operand if x is y else merged._replace(bounds=operand.bounds and error_bounds.compute_dtype_bounds(x.dtype))
        for operand, (x, y) in zip(operands, variables)
    ]
    outputs, effects = _analyze_nested_graph(op.body, inputs)
    conditions, condition_effects = _analyze_nested_graph(op.condition, inputs)
    merged = _merge([merged, *outputs, *effects, *conditions, *condition_effects])
    changing = [pair for *pair, (x, y) in zip(operands, outputs, variables) if x is not y]
    if any(value.bounds and not value.bounds.is_exact for pair in changing for value in pair):
        merged = _report(node, merged, "a float64 loop variable")
    results = [merged._replace(bounds=y.bounds and x.bounds) for x, y in zip(inputs, outputs)]
    return merged._replace(results=results)


def _compute_op_bounds(node: Node, operands: list[Bounds]) -> Bounds | None:
    """The bounds of an op's result, given those of its float64 operands."""
    op, joined = node.op, error_bounds.join(operands)
    if isinstance(op, ops.Cast) and (node.dtype in FLOATS or node.dtype.kind == "c"):
        return joined
    if is_data_movement(node) or op.name in _SELECTIONS or (isinstance(op, ComplexToReal) and op.function != "abs"):
        return joined
    if op is ops.NEG:
        return error_bounds.negate(joined)
    if op in _RECTIFIERS:
        return joined._replace(min_magnitude=min(joined.min_magnitude, 1), is_nonnegative=op is not ops.RELU_N1_TO_1)
    if op is ops.ABS:
        return joined._replace(is_nonnegative=True)
    if op in (ops.FLOOR, ops.CEIL) or (op is ops.ROUND and joined.is_float32):
        rounded = joined._replace(min_magnitude=1, max_magnitude=joined.max_magnitude + 1, is_integer=True)
        return rounded if joined.is_exact else None
    if _is_computed_exactly(node):
        # All of these have a discontinuity, or hand the value to code that is not analyzed.
        return (joined if isinstance(op, TopK) else Bounds()) if joined.is_exact else None
    is_complex = any(x.dtype == C128 for x in node.inputs)
    if is_complex or joined.max_magnitude == math.inf or op.name not in _ARITHMETIC:
        return None
    return _ARITHMETIC[op.name](node, *operands)


def _is_computed_exactly(node: Node) -> bool:
    op = node.op
    has_kernel = any(x.dtype in _WIDE_DTYPES and x.dtype in LITERT.get_dtypes(op) for x in node.inputs)
    return has_exact_form(node) or has_kernel or isinstance(op, ops.Cast | Stateful | ForeignOp | Opaque)


def _count_terms(node: Node) -> float:
    """The number of elements that each element of a sum or mean is computed from."""
    x, axes = node.inputs
    dims = x.shape if axes.ints is None else [x.shape[axis] for axis in axes.ints if x.rank]
    return math.prod(dim if isinstance(dim, int) else 2**31 for dim in dims)


def _compute_mean_bounds(node: Node, x: Bounds) -> Bounds | None:
    count = _count_terms(node)
    total = error_bounds.add_terms(x, count)
    return total and error_bounds.divide(total, Bounds(1, max(count, 1), error=0, is_nonzero=True))


def _compute_squared_difference_bounds(node: Node, x: Bounds, y: Bounds) -> Bounds | None:
    difference = error_bounds.add(x, error_bounds.negate(y))
    return difference and error_bounds.compute_square(difference)


def _compute_reciprocal_root_bounds(node: Node, x: Bounds) -> Bounds | None:
    root = error_bounds.compute_square_root(x)
    return root and error_bounds.divide(error_bounds.compute_constant_bounds(np.ones(())), root)


def _compute_power_bounds(node: Node, x: Bounds, exponent: Bounds) -> Bounds | None:
    if node.inputs[1].scalar == 0.5:
        return error_bounds.compute_square_root(x)
    return error_bounds.compute_square(x) if node.inputs[1].scalar == 2 else None


def _make_function_rule(
    min_magnitude: float, max_magnitude: float, is_nonnegative: bool
) -> Callable[..., Bounds | None]:
    """A function with results of these magnitudes. It may be ill-conditioned, so its operand must be exact."""
    result = make_result_bounds(min_magnitude, max_magnitude, _KERNEL_ERROR, is_nonnegative)
    return lambda node, x: result if x.is_float32 else None


def _compute_tanh_bounds(node: Node, x: Bounds) -> Bounds:
    """Its condition number is at most 1, and an operand that overflows saturates it."""
    return make_result_bounds(min(x.min_magnitude, 0.5), 1, x.error + _KERNEL_ERROR, x.is_nonnegative)


_SELECTIONS = {op.name for op in (ops.MAXIMUM, ops.MINIMUM, REDUCE_MAX, REDUCE_MIN)}
_RECTIFIERS = (ops.RELU, ops.RELU6, ops.RELU_0_TO_1, ops.RELU_N1_TO_1)
_ARITHMETIC: dict[str, Callable[..., Bounds | None]] = {
    ops.ADD.name: lambda node, x, y: error_bounds.add(x, y),
    ops.SUB.name: lambda node, x, y: error_bounds.add(x, error_bounds.negate(y)),
    ops.MUL.name: lambda node, x, y: error_bounds.multiply(x, y),
    ops.DIV.name: lambda node, x, y: error_bounds.divide(x, y),
    ops.SQUARE.name: lambda node, x: error_bounds.compute_square(x),
    ops.SQRT.name: lambda node, x: error_bounds.compute_square_root(x),
    ops.RSQRT.name: _compute_reciprocal_root_bounds,
    ops.POW.name: _compute_power_bounds,
    ops.SQUARED_DIFFERENCE.name: _compute_squared_difference_bounds,
    ops.EXP.name: _make_function_rule(0, FLOAT32_MAX**2, is_nonnegative=True),
    ops.LOG.name: _make_function_rule(2.0**-25, 89, is_nonnegative=False),
    ops.LOGISTIC.name: _make_function_rule(0, 1, is_nonnegative=True),
    ops.TANH.name: _compute_tanh_bounds,
    SUM.name: lambda node, x: error_bounds.add_terms(x, _count_terms(node)),
    Cumsum.name: lambda node, x: error_bounds.add_terms(x, _count_terms(node)),
    MEAN.name: _compute_mean_bounds,
}
