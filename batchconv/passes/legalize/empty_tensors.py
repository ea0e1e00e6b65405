"""Tensors with no elements, on which many kernels fail or give other values than TensorFlow's."""

import numpy as np

from batchconv.builder import Builder
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import GetResult, Node
from batchconv.ir.dims import has_size_overflow, is_static
from batchconv.passes.rewriter import rewrite_rule


def _as_constant(b: Builder, x: Node) -> Node:
    if 0 in x.shape and is_static(shape := x.shape) and not x.is_constant and not x.type.quant:
        if has_size_overflow(shape):
            raise DiagnosticError(f"the size of {x.type} overflows")
        return b.const(np.empty(shape, x.dtype))
    return x


@rewrite_rule()
def fold_empty_tensors(b: Builder, node: Node) -> Node | None:
    """Replace an empty tensor of static shape by a constant, so that its users can be folded."""
    if not node.op.pure or node.op.subgraphs:
        return None
    if 0 in node.shape and (constant := _as_constant(b, node)) is not node:
        return constant
    for operand in node.inputs:
        if 0 in operand.shape and not isinstance(node.op, GetResult):
            operands = tuple(_as_constant(b, x) for x in node.inputs)
            return None if operands == node.inputs else b.emit(node.op, *operands)
    return None
