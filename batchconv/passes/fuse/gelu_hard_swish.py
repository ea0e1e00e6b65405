"""Fusing decomposed GELU and hard swish. Each is `x` times a function of a polynomial in `x`."""

import math
from itertools import zip_longest

from batchconv.builder import Builder
from batchconv.ir import Node, Op
from batchconv.ir.types import F32
from batchconv.ops.elementwise import ADD, DIV, ERF, ERFC, HARD_SWISH, MUL, NEG, POW, SQUARE, SUB, TANH, Binary, Gelu
from batchconv.passes.canonicalize.clamps import CLAMPING, Clamp, match_clamp
from batchconv.passes.patterns import apply_fused_activation, get_splat_value, is_broadcastable_to, match_scalar_operand
from batchconv.passes.rewriter import rewrite_rule

Polynomial = list[float]  # coefficients, the constant term first

_MAX_FACTORS = 8
_MAX_POLYNOMIAL_DEPTH = 6
_GATES = {ADD.name, SUB.name, ERFC.name, *CLAMPING}
_TANH_SCALE = math.sqrt(2 / math.pi)
# By nonlinearity: the gate as a polynomial in it, its argument as a polynomial in x, and the op equal to x * gate / 2.
_GELUS: dict[Op, tuple[Polynomial, Polynomial, Gelu]] = {
    ERF: ([1, 1], [0, math.sqrt(0.5)], Gelu()),
    ERFC: ([0, 1], [0, -math.sqrt(0.5)], Gelu()),
    TANH: ([1, 1], [0, _TANH_SCALE, 0, 0.044715 * _TANH_SCALE], Gelu(approximate=True)),
}


def _multiply_polynomials(p: Polynomial, q: Polynomial) -> Polynomial:
    product = [0.0] * (len(p) + len(q) - 1)
    for i, first in enumerate(p):
        for j, second in enumerate(q):
            product[i + j] += first * second
    return product


def _combine_polynomials(name: str, operands: tuple[Node, ...], x: Node, depth: int) -> Polynomial | None:
    if (p := _match_polynomial(operands[0], x, depth)) is None or (
        q := _match_polynomial(operands[-1], x, depth)
    ) is None:
        return None
    if name in (ADD.name, SUB.name):
        return [u + v if name == ADD.name else u - v for u, v in zip_longest(p, q, fillvalue=0.0)]
    if name == NEG.name:
        return _multiply_polynomials(p, [-1])
    if name == DIV.name:
        return _multiply_polynomials(p, [1 / q[0]]) if len(q) == 1 and q[0] else None
    if name == POW.name:
        return _multiply_polynomials(p, _multiply_polynomials(p, p)) if q == [3] else None
    return _multiply_polynomials(p, q) if name in (MUL.name, SQUARE.name) else None


def _match_polynomial(node: Node, x: Node, depth: int = _MAX_POLYNOMIAL_DEPTH) -> Polynomial | None:
    if node is x:
        return [0, 1]
    if node.is_constant:
        number = get_splat_value(node)
        return [number] if number is not None and is_broadcastable_to(node, x) else None
    if depth and node.op in (ADD, SUB, MUL, DIV, POW, NEG, SQUARE):
        return _combine_polynomials(node.op.name, node.inputs, x, depth - 1)
    return None


def _is_close(p: Polynomial | None, expected: Polynomial, scale: float = 1) -> bool:
    pairs = zip_longest(p or [], expected, fillvalue=0.0)
    return p is not None and all(
        math.isclose(actual_term, scale * expected_term, rel_tol=2e-6) for actual_term, expected_term in pairs
    )


def _match_gelu(gate: Node, x: Node) -> tuple[Op, float] | None:
    nonlinearity = gate
    for _ in range(3):
        if not isinstance(nonlinearity.op, Binary):
            break
        nonlinearity = nonlinearity.inputs[nonlinearity.inputs[0].is_constant]
    if nonlinearity.op.name not in (ERF.name, ERFC.name, TANH.name) or not (
        outer := _match_polynomial(gate, nonlinearity)
    ):
        return None
    expected_outer, argument, gelu = _GELUS[nonlinearity.op]
    if _is_close(outer, expected_outer, outer[-1]) and _is_close(
        _match_polynomial(nonlinearity.inputs[0], x), argument
    ):
        return gelu, 2 * outer[-1]
    return None


def _match_hard_swish(clamp: Clamp, x: Node) -> tuple[Op, float] | None:
    if clamp.low != 0 or not 0 < clamp.high < math.inf:
        return None
    if clamp.fused:
        is_arithmetic = isinstance(clamp.x.op, Binary)
        line = (
            _combine_polynomials(clamp.x.op.name, clamp.x.inputs, x, _MAX_POLYNOMIAL_DEPTH) if is_arithmetic else None
        )
    else:
        line = _match_polynomial(clamp.x, x)
    return (HARD_SWISH, clamp.high) if _is_close(line, [1 / 2, 1 / 6], clamp.high) else None


def _collect_factors(b: Builder, product: Node) -> tuple[float, list[Node]]:
    """Split `product` into a scalar and tensor factors. A factor with several uses, such as `x`, is not split."""
    number, factors, pending = 1.0, list[Node](), list(product.inputs)
    for _ in range(_MAX_FACTORS):
        if not pending:
            break
        node = pending.pop()
        if not isinstance(node.op, Binary) or node.op.activation or b.use_counts[node] > 1:
            factors.append(node)
        elif matched := match_scalar_operand(node, MUL):
            number *= matched[1]
            pending.append(matched[0])
        elif (matched := match_scalar_operand(node, DIV)) and matched[1]:
            number /= matched[1]
            pending.append(matched[0])
        elif node.op == MUL:
            pending += node.inputs
        else:
            factors.append(node)
    return number, factors + pending


@rewrite_rule(MUL)
def identify_gelu_or_hard_swish(b: Builder, node: Node) -> Node | None:
    """A residual scalar factor merges with the following one if the source scales last."""
    if node.inputs[1].is_constant or node.inputs[0].is_constant or node.dtype != F32:
        return None
    number, factors = _collect_factors(b, node)
    for gate in factors:
        if gate.op.name not in _GATES:
            continue
        clamp = match_clamp(gate)
        for x in factors:
            if x is not gate and (matched := _match_hard_swish(clamp, x) if clamp else _match_gelu(gate, x)):
                result, scale = b.emit(matched[0], x), number * matched[1]
                factors.remove(x)
                factors.remove(gate)
                for other in factors:
                    result = b.mul(result, other)
                return apply_fused_activation(b, result if _is_close([scale], [1]) else b.mul(result, scale), node)
    return None
