"""Lowering complex arithmetic and data movement to ops on the real and imaginary parts."""

from collections.abc import Callable

from batchconv.builder import Builder
from batchconv.decompositions.complex_numbers import Parts, get_real_and_imaginary, join, match_parts, multiply
from batchconv.ir import Node
from batchconv.ir.types import BOOL
from batchconv.ops import elementwise as ops
from batchconv.ops.complex import COMPLEX_ABS, PART_TYPES
from batchconv.ops.linear import BatchMatMul
from batchconv.ops.shape import ReshapeLike, ShapeOf
from batchconv.passes.patterns import emit_like
from batchconv.passes.rewriter import rewrite_rule
from batchconv.targets.litert.kernels import MAX_COMPLEX_MUL_RANK


def _compute_scale(b: Builder, z: Parts) -> Node:
    """Return the divisor of `z` that keeps its squares from overflowing or underflowing."""
    return b.maximum(b.maximum(b.emit(ops.ABS, z[0]), b.emit(ops.ABS, z[1])), 1e-37)


def _emit_magnitude(b: Builder, z: Parts) -> Node:
    return b.emit(COMPLEX_ABS, join(b, *z))


def _divide(b: Builder, x: Parts, y: Parts) -> Parts:
    scale = _compute_scale(b, y)
    real, imaginary = b.div(y[0], scale), b.div(y[1], scale)
    norm = b.add(b.mul(real, y[0]), b.mul(imaginary, y[1]))
    product = multiply(b, x, (real, b.emit(ops.NEG, imaginary)))
    return b.div(product[0], norm), b.div(product[1], norm)


def _from_polar(b: Builder, radius: Node, angle: Node) -> Parts:
    return b.mul(radius, b.emit(ops.COS, angle)), b.mul(radius, b.emit(ops.SIN, angle))


def _emit_exp(b: Builder, z: Parts) -> Parts:
    return _from_polar(b, b.emit(ops.EXP, z[0]), z[1])


def _emit_log(b: Builder, z: Parts) -> Parts:
    return b.emit(ops.LOG, _emit_magnitude(b, z)), b.emit(ops.ATAN2, z[1], z[0])


def _emit_sqrt(b: Builder, z: Parts) -> Parts:
    return _from_polar(b, b.emit(ops.SQRT, _emit_magnitude(b, z)), b.mul(b.emit(ops.ATAN2, z[1], z[0]), 0.5))


def _emit_sign(b: Builder, z: Parts) -> Parts:
    size = b.maximum(_emit_magnitude(b, z), 1e-37)
    return b.div(z[0], size), b.div(z[1], size)


_FORMULAS: dict[str, Callable[..., Parts]] = {
    ops.MUL.name: multiply,
    ops.DIV.name: _divide,
    ops.SQUARE.name: lambda b, z: multiply(b, z, z),
    ops.EXP.name: _emit_exp,
    ops.LOG.name: _emit_log,
    ops.SQRT.name: _emit_sqrt,
    ops.SIGN.name: _emit_sign,
}


@rewrite_rule(ShapeOf)
def read_shape_from_real_part(b: Builder, node: Node) -> Node | None:
    (z,) = node.inputs
    known = match_parts(b, z) if z.dtype in PART_TYPES else None
    return b.emit(node.op, known[0]) if known else None


def _has_complex_kernel(b: Builder, node: Node) -> bool:
    if node.op == ops.MUL:
        return node.rank <= MAX_COMPLEX_MUL_RANK and b.target.is_legal(node)
    return isinstance(node.op, ReshapeLike)


@rewrite_rule()
def split_complex(b: Builder, node: Node) -> Node | None:
    if node.dtype not in PART_TYPES or not node.type.ranked:
        return None
    op, operands = node.producer.op, node.producer.inputs
    if not operands or (
        _has_complex_kernel(b, node) and not any(x.dtype in PART_TYPES and match_parts(b, x) for x in operands)
    ):
        return None
    if op.moves_data or op.is_linear:
        halves = [
            [get_real_and_imaginary(b, x)[half] if x.dtype in PART_TYPES else x for x in operands] for half in (0, 1)
        ]
        return join(b, *(emit_like(b, node, half) for half in halves))
    if isinstance(op, BatchMatMul):
        (p, q), (r, s) = (get_real_and_imaginary(b, x) for x in operands)
        return join(b, b.sub(b.emit(op, p, r), b.emit(op, q, s)), b.add(b.emit(op, p, s), b.emit(op, q, r)))
    if isinstance(op, ops.Cast) and (operands[0].dtype in PART_TYPES or node.dtype not in b.target.get_dtypes(op)):
        source = get_real_and_imaginary(b, operands[0] if operands[0].dtype in PART_TYPES else node)
        return join(b, *(b.cast(part, PART_TYPES[node.dtype]) for part in source))
    formula = _FORMULAS.get(op.name)
    return join(b, *formula(b, *(get_real_and_imaginary(b, x) for x in operands))) if formula else None


@rewrite_rule(ops.EQUAL, ops.NOT_EQUAL, ops.Cast)
def lower_complex_comparison_or_cast(b: Builder, node: Node) -> Node | None:
    if node.inputs[0].dtype not in PART_TYPES or node.dtype in PART_TYPES or not node.type.ranked:
        return None
    if isinstance(node.op, ops.Cast):
        return None if node.dtype == BOOL else b.cast(get_real_and_imaginary(b, node.inputs[0])[0], node.dtype)
    halves = [b.emit(node.op, x, y) for x, y in zip(*(get_real_and_imaginary(b, z) for z in node.inputs))]
    return b.emit(ops.LOGICAL_AND if node.op == ops.EQUAL else ops.LOGICAL_OR, *halves)
