"""Contractions over an empty axis. Each sum is zero, but XNNPACK fails to prepare the operator."""

import numpy as np

from batchconv.builder import Builder
from batchconv.ir import Node, SymbolicDim
from batchconv.ops.concatenation import Concat, Pad
from batchconv.ops.linear import BatchMatMul, FullyConnected, Softmax, WeightedOp
from batchconv.ops.opaque import TENSOR
from batchconv.ops.shape import Transpose
from batchconv.ops.transposed import Conv3DTranspose, TransposeConv
from batchconv.passes.legalize.ranks import broadcast_sizes
from batchconv.passes.rewriter import rewrite_rule

_MAX_VISITED_NODES = 16


@rewrite_rule(BatchMatMul)
def fold_empty_matmul(b: Builder, node: Node) -> Node | None:
    op, (x, y) = node.op, node.inputs
    assert isinstance(op, BatchMatMul)
    if 0 not in x.shape and 0 not in y.shape:
        return None
    batch = broadcast_sizes(b, node.inputs, range(-node.rank, -2))
    return b.full(
        [*batch, b.get_dim(x, -1 if op.transpose_x else -2), b.get_dim(y, -2 if op.transpose_y else -1)], 0, x.dtype
    )


@rewrite_rule(FullyConnected, TransposeConv, Conv3DTranspose)
def fold_empty_layer(b: Builder, node: Node) -> Node | None:
    """A layer with no input channels returns its bias. TensorFlow rejects a forward convolution without any."""
    op = node.op
    assert isinstance(op, WeightedOp)
    x, weights, bias = op.get_input_weights_bias(node.inputs)
    if weights.shape[-1] != 0:
        return None
    shape = [*b.get_dims(x)[:-1], b.get_dim(bias, 0)] if isinstance(op, FullyConnected) else node.inputs[0]
    return b.broadcast_to(b.emit(op.activation, bias) if op.activation else bias, shape)


@rewrite_rule(BatchMatMul)
def pad_dynamic_contraction(b: Builder, node: Node) -> Node | None:
    """Append a zero to a contracted axis whose length can be zero at run time."""
    op = node.op
    assert isinstance(op, BatchMatMul)
    operands = list(zip(node.inputs, (-2 if op.transpose_x else -1, -1 if op.transpose_y else -2)))
    # If the result has the same length on an axis, as in self-attention, it is empty too.
    if any(not isinstance(x.shape[axis], SymbolicDim) or x.shape[axis] in node.shape for x, axis in operands):
        return None
    if (
        node.dtype not in b.target.get_dtypes(op)
        or node.origin.op == TENSOR
        or any(_is_nonempty(x, axis) for x, axis in operands)
    ):
        return None
    return b.emit(op, *(_append_zero(b, x, axis) for x, axis in operands))


def _append_zero(b: Builder, x: Node, axis: int) -> Node:
    paddings = np.zeros((x.rank, 2), int)
    paddings[axis, 1] = 1
    return b.pad(x, paddings.tolist())


def _is_nonempty(root: Node, root_axis: int) -> bool:
    """Whether the axis has constant padding or a static part, or is that of a softmax, which needs an element."""
    pending = [(root, root_axis)]
    for x, axis in pending:
        op = x.op
        if len(pending) > _MAX_VISITED_NODES:
            break
        if isinstance(op, Softmax) and axis == -1:
            return True
        if isinstance(op, Pad) and (amounts := x.inputs[1].ints) and any(amounts[2 * axis :][:2]):
            return True
        if isinstance(op, Concat) and op.axis == x.rank + axis:
            if any(isinstance(part.shape[axis], int) and part.shape[axis] for part in x.inputs):
                return True
        elif isinstance(op, Transpose) and (permutation := x.inputs[1].ints):
            pending.append((x.inputs[0], permutation[axis] % x.rank - x.rank))
        elif op.elementwise or op.moves_data:
            operands = [y for y in x.inputs[op.data_operands] if y.rank >= -axis]
            pending += [(y, axis) for y in operands if y.shape[axis] == x.shape[axis]]
    return False
