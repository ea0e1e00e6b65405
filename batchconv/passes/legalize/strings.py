"""Lowering data movement on strings to LiteRT's only kernel for it: GATHER from a vector."""

from batchconv.builder import Builder
from batchconv.ir import Node
from batchconv.ir.types import STRING
from batchconv.ops.concatenation import Pad
from batchconv.ops.slicing import Gather
from batchconv.passes.patterns import emit_like
from batchconv.passes.rewriter import rewrite_rule


@rewrite_rule()
def lower_string_movement(b: Builder, node: Node) -> Node | None:
    """Apply the op to the flat indices of the strings, then gather the strings by those indices."""
    if node.dtype != STRING or STRING not in b.target.get_dtypes(Gather):
        return None
    op, operands = node.producer.op, node.producer.inputs
    if not op.moves_data or len(data := operands[op.data_operands]) != 1 or op.name == Pad.name:
        return None
    (strings,) = data
    if STRING in b.target.get_dtypes(op) and not (isinstance(op, Gather) and strings.rank > 1):
        return None
    moved = emit_like(b, node, [b.compute_flat_indices(x) if x is strings else x for x in operands])
    return b.gather(b.flatten(strings), moved)
