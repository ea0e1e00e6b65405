"""Decomposing a FakeQuant node that remains in a float region."""

from batchconv.builder import Builder
from batchconv.decompositions.fake_quant import emit_fake_quant
from batchconv.ir import Node, Op
from batchconv.ops.quantization import FakeQuant


def decompose_fake_quant(b: Builder, op: Op, inputs: tuple[Node, ...] | list[Node]) -> Node | None:
    """Return float arithmetic for `op` if it is a FakeQuant without a LiteRT kernel, else None."""
    if not isinstance(op, FakeQuant) or op.is_builtin:
        return None
    return emit_fake_quant(b, op, inputs[0])
