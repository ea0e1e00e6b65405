"""Reading the real or imaginary part of a complex tensor from the operands that construct it."""

from batchconv.builder import Builder
from batchconv.decompositions.complex_numbers import match_parts
from batchconv.ir import Node
from batchconv.ops.complex import IMAG, REAL
from batchconv.passes.rewriter import rewrite_rule


@rewrite_rule(REAL, IMAG)
def forward_complex_part(b: Builder, node: Node) -> Node | None:
    known = match_parts(b, node.inputs[0])
    return known[node.op == IMAG] if known else None
