"""Fusing activations into their producers, and identifying leaky rectifiers."""

import math
from dataclasses import replace

from batchconv.builder import Builder
from batchconv.ir import Node
from batchconv.ir.types import F32
from batchconv.ops.elementwise import (
    ABS,
    ADD,
    GREATER,
    GREATER_EQUAL,
    LESS,
    LESS_EQUAL,
    MAXIMUM,
    MINIMUM,
    MUL,
    NEG,
    PRELU,
    RELU,
    RELU_0_TO_1,
    SUB,
    Activated,
    Binary,
    LeakyRelu,
    Select,
    Unary,
)
from batchconv.passes.canonicalize.clamps import (
    ACTIVATION_BOUNDS,
    ACTIVATIONS_BY_BOUNDS,
    match_clamp,
    match_single_clamp,
)
from batchconv.passes.patterns import (
    apply_fused_activation,
    get_small_value,
    get_splat_value,
    has_float_operands,
    is_broadcastable_to,
    match_constant_operand,
)
from batchconv.passes.rewriter import rewrite_rule
from batchconv.targets.litert.kernels import MAX_FUSED_PRELU_RANK


def _can_fuse(b: Builder, producer: Node) -> bool:
    op = producer.op
    fusing = isinstance(op, Activated) and not (isinstance(op, Binary) and not op.options_table.name)
    return fusing and b.use_counts[producer] <= 1 and has_float_operands(producer)


@rewrite_rule(MAXIMUM, MINIMUM, *ACTIVATION_BOUNDS)
def fuse_activation(b: Builder, node: Node) -> Node | None:
    if not (clamp := match_clamp(node)) or not _can_fuse(b, producer := clamp.x):
        return None
    op, activation = producer.op, ACTIVATIONS_BY_BOUNDS.get((clamp.low, clamp.high))
    assert isinstance(op, Activated)
    if producer not in node.inputs or not isinstance(activation, Unary) or (op.activation and not clamp.fused):
        return None
    if activation is not RELU_0_TO_1:
        return b.emit(replace(op, activation=activation), *producer.inputs)
    # RELU_0_TO_1 cannot be fused, and XNNPACK does not run it. A fused RELU and MINIMUM also cost one op.
    return None if op.activation else b.minimum(b.emit(replace(op, activation=RELU), *producer.inputs), 1)


def _emit_leaky_relu(b: Builder, x: Node, slope: Node) -> Node | None:
    """Emit `where(x > 0, x, x * slope)` as LEAKY_RELU or PRELU, or return None if neither applies."""
    if x.dtype != F32 or not slope.is_constant or not is_broadcastable_to(slope, x):
        return None
    if (number := get_splat_value(slope)) is not None:
        return b.emit(LeakyRelu(number), x)
    return b.emit(PRELU, x, slope) if x.rank <= MAX_FUSED_PRELU_RANK else None


def _is_negation(node: Node, x: Node) -> bool:
    if node.op.name == MUL.name:
        matched = match_constant_operand(node)
        return (
            matched is not None
            and matched[0] is x
            and get_splat_value(matched[1]) == -1
            and is_broadcastable_to(matched[1], x)
        )
    return node.op is NEG and node.inputs[0] is x


def _match_negative_part_factor(node: Node, x: Node) -> float | None:
    """Return the factor for which `node` equals `factor * min(x, 0)`, or None."""
    if clamp := match_single_clamp(node):
        if (clamp.low, clamp.high) == (-math.inf, 0):
            return 1 if clamp.x is x else None
        plain = clamp.fused or not match_single_clamp(clamp.x)
        return -1 if (clamp.low, clamp.high) == ACTIVATION_BOUNDS[RELU] and plain and _is_negation(clamp.x, x) else None
    if node.op == SUB and node.inputs[0] is x and (other := node.inputs[1]).inputs == (x,):
        return 2 if other.op is ABS else 1 if other.op is RELU else None
    return None


@rewrite_rule(ADD, SUB)
def identify_prelu(b: Builder, node: Node) -> Node | None:
    positive, term = node.inputs
    if term.op is RELU and node.op.name == ADD.name:
        positive, term = term, positive
    if positive.op is not RELU or term.op != MUL or node.dtype != F32:
        return None
    x, constants = positive.inputs[0], list[Node]()
    while len(constants) < 3 and term.op == MUL and (matched := match_constant_operand(term)):
        term = matched[0]
        constants.append(matched[1])
    if (multiple := _match_negative_part_factor(term, x)) is None:
        return None
    slope = b.const(multiple if node.op.name == ADD.name else -multiple, F32)
    for constant in constants:
        slope = b.mul(constant, slope)
    leaky = _emit_leaky_relu(b, x, slope)
    return leaky and apply_fused_activation(b, leaky, node)


def _match_slope(node: Node, x: Node) -> Node | None:
    matched = node.op == MUL and match_constant_operand(node)
    return matched[1] if matched and matched[0] is x else None


@rewrite_rule(MAXIMUM)
def identify_leaky_maximum(b: Builder, node: Node) -> Node | None:
    for x, scaled in (node.inputs, node.inputs[::-1]):
        if (slope := _match_slope(scaled, x)) and (value := get_small_value(slope)) is not None and (value <= 1).all():
            return _emit_leaky_relu(b, x, slope)
    return None


@rewrite_rule(Select)
def identify_leaky_select(b: Builder, node: Node) -> Node | None:
    condition, x, scaled = node.inputs
    if condition.op in (LESS, LESS_EQUAL):
        x, scaled = scaled, x
    elif condition.op not in (GREATER, GREATER_EQUAL):
        return None
    tested, zero = condition.inputs
    if (
        tested is x
        and get_splat_value(zero) == 0
        and is_broadcastable_to(zero, x)
        and (slope := _match_slope(scaled, x))
    ):
        return _emit_leaky_relu(b, x, slope)
    return None
