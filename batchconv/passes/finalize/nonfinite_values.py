"""Giving TensorFlow's NaNs and infinities to the tensors that a model tests for them.

LiteRT's built-in arithmetic clamps an infinity to the largest float32. XNNPACK's clamps and approximations turn NaN
into a number, depending on the processor. The corrections therefore rely only on comparisons, logical ops, SELECT_V2,
NEG and ABS, which are exact everywhere.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from batchconv.builder import Builder, Context, Pass, ReplacementHistory
from batchconv.ir import Graph, Node, Op
from batchconv.ir.types import F32
from batchconv.ops import elementwise as ops
from batchconv.ops.convolution import AveragePool2D, MaxPool2D
from batchconv.ops.linear import BatchMatMul, Softmax, WeightedOp
from batchconv.ops.reduce import REDUCE_ALL, REDUCE_ANY, REDUCE_MAX, REDUCE_MIN, Reduce
from batchconv.passes.analysis.nonfinite_tests import BackwardSlice, has_nonfinite_test
from batchconv.passes.lowering_rules import select_lowering_rules
from batchconv.passes.patterns import has_float_operands
from batchconv.passes.rewriter import create_builder
from batchconv.passes.workarounds.xnnpack_bypass import emit_builtin_kernel
from batchconv.targets import xnnpack
from batchconv.targets.litert.kernels import SATURATING_OPS

_FLOAT_MAX = float(np.finfo(F32).max)
_OVERFLOW_SCALE = 2.0**-37  # scales exactly, and keeps an operand of an overflowing op a normal number
_EXACT_OPS = (ops.ABS, ops.NEG, ops.SQUARE, ops.ATAN2, ops.FLOOR_MOD, ops.FLOOR_DIV)


def preserve_nonfinite_values(graph: Graph, context: Context, lineage: ReplacementHistory) -> Graph:
    """Correct every float32 op that reaches a test for NaN or infinity. A graph without a test is returned as is."""
    if not has_nonfinite_test(graph):
        return graph
    lineage.append(rebuilt := _rebuild_nodes(graph, BackwardSlice(graph), context))
    return graph.remap(rebuilt)


def _rebuild_nodes(graph: Graph, tested: BackwardSlice, context: Context) -> dict[Node, Node]:
    b, rebuilt = create_builder([select_lowering_rules(context.target.workarounds)], context), dict[Node, Node]()
    for node in graph:
        b.origin, op, inputs = node.origin, node.op, tuple(rebuilt[x] for x in node.inputs)
        if node in tested.subgraphs:
            pairs = zip(op.subgraphs, tested.subgraphs[node])
            op = op.replace_subgraphs(*(inner.remap(_rebuild_nodes(inner, nodes, context)) for inner, nodes in pairs))
        result = node if op is node.op and inputs == node.inputs else b.create_node(op, inputs, node.type)
        if node in tested.nodes and inputs and has_float_operands(node) and (corrected := _correct_node(b, result)):
            b.remarks.record_applied(Pass.LOWER, preserve_nonfinite_values.__name__)
            result = corrected
        rebuilt[node] = result
    return rebuilt


def _correct_node(b: Builder, node: Node) -> Node | None:
    """None for an op that moves data, or whose kernels follow IEEE 754."""
    op = node.op
    if op in _EXACT_OPS:
        return None
    if isinstance(op, ops.Activated) and op.activation:
        linear = b.create_node(replace(op, activation=None), node.inputs, node.type)
        linear = _correct_node(b, linear) or linear
        return _correct_unary(b, b.create_node(op.activation, [linear], node.type))
    if isinstance(op, ops.Unary | ops.FloatFunction):
        return _correct_unary(b, node)
    if isinstance(op, ops.Binary):
        return _correct_binary(b, node)
    if isinstance(op, WeightedOp | BatchMatMul | AveragePool2D):
        return _correct_linear(b, node)
    if isinstance(op, MaxPool2D):
        return _correct_max_pool(b, node)
    if isinstance(op, Softmax):
        return _correct_softmax(b, node)
    if op.name in (REDUCE_MAX.name, REDUCE_MIN.name):
        return _correct_extremum(b, node)
    return None


def _correct_unary(b: Builder, node: Node) -> Node:
    op, (x,) = node.op, node.inputs
    result = emit_builtin_kernel(b, op, x) if op.name in xnnpack.APPROXIMATED_OPS else node
    with np.errstate(all="ignore"):
        at_negative, at_positive = op.evaluate(np, np.array([-math.inf, math.inf], F32)).tolist()
    limit = b.select(b.binary(ops.LESS, x, 0), at_negative, b.const(math.nan, F32))
    limit = b.select(b.binary(ops.GREATER, x, 0), at_positive, limit)
    return b.select(b.binary(ops.LESS, b.emit(ops.ABS, x), math.inf), result, limit)


def _correct_binary(b: Builder, node: Node) -> Node:
    op, (x, y) = node.op, node.inputs
    assert isinstance(op, ops.Binary)
    if op == ops.POW:  # the kernel is libm's, except that it multiplies out an integer exponent
        return _replace_with_infinity(b, node, _is_saturated(b, node))
    result = node
    if op.name in SATURATING_OPS:
        # A result can equal the largest float32 without overflow, as a masked logit does. It then scales exactly.
        scaled_y = b.mul(y, _OVERFLOW_SCALE) if op in (ops.ADD, ops.SUB) else y
        scaled = b.emit(ops.ABS, b.emit(op, b.mul(x, _OVERFLOW_SCALE), scaled_y))
        overflows = b.binary(ops.NOT_EQUAL, scaled, _FLOAT_MAX * _OVERFLOW_SCALE)
        result = _replace_with_infinity(b, node, b.emit(ops.LOGICAL_AND, _is_saturated(b, node), overflows))
    terms = [[_is_nan(b, x)], [_is_nan(b, y)], *_list_invalid_operands(b, op, x, y)]
    possible = [term for term in terms if not any(map(_is_always_false, term))]
    conditions = [_combine(b, ops.LOGICAL_AND, term) for term in possible]
    return b.select(_combine(b, ops.LOGICAL_OR, conditions), math.nan, result) if conditions else result


def _list_invalid_operands(b: Builder, op: Op, x: Node, y: Node) -> list[list[Node]]:
    """The conjunctions under which `op` gives NaN for operands that are not NaN."""

    def has_magnitude(operand: Node, magnitude: float) -> Node:
        return b.binary(ops.EQUAL, b.emit(ops.ABS, operand), magnitude)

    if op in (ops.ADD, ops.SUB, ops.SQUARED_DIFFERENCE):
        cancels = b.emit(ops.EQUAL, x, b.emit(ops.NEG, y) if op == ops.ADD else y)
        return [[has_magnitude(x, math.inf), has_magnitude(y, math.inf), cancels]]
    pairs = {ops.MUL.name: [(0, math.inf), (math.inf, 0)], ops.DIV.name: [(0, 0), (math.inf, math.inf)]}
    return [[has_magnitude(x, left), has_magnitude(y, right)] for left, right in pairs.get(op.name, [])]


def _correct_linear(b: Builder, node: Node) -> Node:
    """Run the op on negated inputs too. An infinity changes its sign, and a NaN that was clamped does not."""
    op, (x, *rest) = node.op, node.inputs
    if isinstance(op, WeightedOp):
        x, weights, bias = op.get_input_weights_bias(node.inputs)
        operands = op.replace_input_weights_bias(node.inputs, b.emit(ops.NEG, x), weights, b.emit(ops.NEG, bias))
    else:
        operands = (b.emit(ops.NEG, x), *rest)
    saturated = _is_saturated(b, node)
    was_nan = b.emit(ops.LOGICAL_AND, saturated, b.emit(ops.EQUAL, node, b.create_node(op, operands, node.type)))
    return b.select(was_nan, math.nan, _replace_with_infinity(b, node, saturated))


def _correct_max_pool(b: Builder, node: Node) -> Node:
    """TensorFlow's kernel starts from the lowest finite float32, and skips NaN."""
    (x,) = node.inputs
    result = b.create_node(node.op, [b.select(b.binary(ops.GREATER, x, -_FLOAT_MAX), x, -_FLOAT_MAX)], node.type)
    return b.select(b.binary(ops.GREATER_EQUAL, result, _FLOAT_MAX), math.inf, result)


def _correct_softmax(b: Builder, node: Node) -> Node:
    """A row is NaN unless its maximum is finite."""
    (x,) = node.inputs
    all_below = b.reduce(REDUCE_ALL, b.binary(ops.LESS, x, math.inf), [-1], keep_dims=True)
    any_above = b.reduce(REDUCE_ANY, b.binary(ops.GREATER, x, -math.inf), [-1], keep_dims=True)
    return b.select(b.emit(ops.LOGICAL_AND, all_below, any_above), node, math.nan)


def _correct_extremum(b: Builder, node: Node) -> Node:
    """The kernels skip NaN, and start from a finite value instead of the identity."""
    op, (x, axes) = node.op, node.inputs
    assert isinstance(op, Reduce)
    identity = -math.inf if op.name == REDUCE_MAX.name else math.inf
    reduce_any = replace(REDUCE_ANY, keep_dims=op.keep_dims)
    result = b.select(b.emit(reduce_any, b.binary(ops.NOT_EQUAL, x, identity), axes), node, identity)
    result = b.select(b.emit(reduce_any, b.binary(ops.EQUAL, x, -identity), axes), -identity, result)
    return b.select(b.emit(reduce_any, _is_nan(b, x), axes), math.nan, result)


def _is_nan(b: Builder, x: Node) -> Node:
    return b.emit(ops.NOT_EQUAL, x, x)


def _is_saturated(b: Builder, x: Node) -> Node:
    return b.binary(ops.GREATER_EQUAL, b.emit(ops.ABS, x), _FLOAT_MAX)


def _is_always_false(condition: Node) -> bool:
    return (value := condition.value) is not None and not value.any()


def _combine(b: Builder, op: ops.Binary, conditions: Sequence[Node]) -> Node:
    return functools.reduce(functools.partial(b.emit, op), conditions)


def _replace_with_infinity(b: Builder, x: Node, condition: Node) -> Node:
    """`x`, with the infinity of its sign where `condition` is true."""
    return b.select(condition, b.select(b.binary(ops.GREATER, x, 0), math.inf, b.const(-math.inf, F32)), x)
