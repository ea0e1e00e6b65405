"""Run-time checks. LiteRT has no assertion op, but its integer FLOOR_MOD fails with "Division by 0"."""

from batchconv.builder.array_builder import Builder
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.types import I32
from batchconv.ops.elementwise import FLOOR_MOD


def assert_nonzero(b: Builder, divisor: Node) -> Node:
    """The integer tensor `divisor`, computed by operators that fail if one of its elements is zero."""
    return b.add(divisor, b.binary(FLOOR_MOD, 0, divisor))


def assert_true(b: Builder, x: Node, condition: Node, reason: str) -> Node:
    """`x`, computed by operators that fail if an element of `condition` is false. `condition` broadcasts to `x`.

    A constant `condition` that is false rejects the model with `reason`.
    """
    if (value := condition.value) is not None:
        if not value.all():
            raise DiagnosticError(reason)
        return x
    return b.mul(x, b.cast(assert_nonzero(b, b.cast(condition, I32)), x.dtype))
