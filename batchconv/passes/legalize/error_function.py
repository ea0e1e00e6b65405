"""Approximating ERF and ERFC nodes that were not fused into a GELU."""

from batchconv.builder import Builder
from batchconv.decompositions.special_functions import evaluate_polynomial
from batchconv.ir import Node
from batchconv.ir.types import F32
from batchconv.ops.elementwise import ABS, ERF, ERFC, EXP, LESS, NEG, SQUARE, TANH
from batchconv.passes.rewriter import rewrite_rule
from gpu_kernels.special import compute_erfc_coefficients

# A minimax fit of p in erf(x) = tanh(x p(x * x)), to 1e-7 relative. Beyond the limit, erf is 1 in float32.
_ERF_FIT = (1.41893874e-07, -5.66903117e-06, 8.76398909e-05, -6.19789644e-04, -1.91826826e-04, 0.102769055, 1.12837927)
_ERF_LIMIT = 4
_ERFC_DEGREE, _ERFC_LIMIT = 7, 10.0  # relative error 2e-7, wherever erfc is nonzero in float32


@rewrite_rule(ERF)
def approximate_erf(b: Builder, node: Node) -> Node | None:
    if node.dtype != F32:
        return None
    x = b.clamp(node.inputs[0], -_ERF_LIMIT, _ERF_LIMIT)
    return b.emit(TANH, b.mul(x, evaluate_polynomial(b, b.emit(SQUARE, x), _ERF_FIT)))


@rewrite_rule(ERFC)
def approximate_erfc(b: Builder, node: Node) -> Node | None:
    """Computing 1 - erf(x) would lose the tail to cancellation."""
    if node.dtype != F32:
        return None
    x = node.inputs[0]
    t = b.div(3, b.add(b.emit(ABS, x), 3))
    fit = evaluate_polynomial(b, t, compute_erfc_coefficients(_ERFC_DEGREE, _ERFC_LIMIT))
    tail = b.mul(b.mul(t, fit), b.emit(EXP, b.emit(NEG, b.emit(SQUARE, x))))
    return b.select(b.binary(LESS, x, 0), b.sub(2, tail), tail)
