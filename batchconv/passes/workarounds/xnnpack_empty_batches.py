"""Padding batches that can be empty at run time, such as the crops of a detector's boxes.

XNNPACK leaves the output shape of a window op uninitialized for an empty batch.
"""

from batchconv.builder import Builder
from batchconv.ir import Node, SymbolicDim
from batchconv.ops.blocks import DepthBlocks, DepthToSpace, SpaceToDepth
from batchconv.ops.concatenation import Pad
from batchconv.ops.convolution import AveragePool2D, Conv2D, Convolution, DepthwiseConv2D, MaxPool2D, Pool2D
from batchconv.ops.slicing import Slice
from batchconv.passes.rewriter import rewrite_rule

_WINDOWED = (Convolution, Pool2D, DepthBlocks)
_BATCH_PADDING = (0, 1, 0, 0, 0, 0, 0, 0)
_MAX_VISITED_NODES = 64


@rewrite_rule(Conv2D, DepthwiseConv2D, MaxPool2D, AveragePool2D, SpaceToDepth, DepthToSpace)
def pad_dynamic_batch(b: Builder, node: Node) -> Node | None:
    x, *rest = node.inputs
    if not isinstance(x.shape[0], SymbolicDim) or _is_padded(x) or not _has_data_dependent_batch(x):
        return None
    if _is_unpadding_slice(x):  # consecutive window ops share the padding
        padded, count = x.inputs[0], b.index(x.inputs[2], 0, 0)
    else:
        padded, count = b.emit(Pad(), x, b.reshape(b.ints(_BATCH_PADDING), [4, 2])), b.to_scalar(b.get_dim(x, 0))
    return b.slice(b.emit(node.op, padded, *rest), [0] * 4, [count, -1, -1, -1])


def _is_padded(x: Node) -> bool:
    return isinstance(x.op, Pad) and any((x.inputs[1].ints or ())[:2])


def _has_batch_padding(x: Node) -> bool:
    """Return whether `x` is the result of window ops on a padded batch."""
    if not isinstance(x.op, _WINDOWED):
        return False
    while isinstance(x.op, _WINDOWED):
        x = x.inputs[0]
    return _is_padded(x)


def _is_unpadding_slice(x: Node) -> bool:
    if not isinstance(x.op, Slice) or not _has_batch_padding(x.inputs[0]):
        return False
    return x.inputs[1].ints == (0,) * 4 and x.inputs[2].get_elements("size")[1:] == (-1,) * 3


def _has_data_dependent_batch(x: Node) -> bool:
    """Return whether the batch size of `x` depends on tensor values."""
    if isinstance(x.op, _WINDOWED):
        return False
    while source := next((y for y in x.inputs if y.shape[:1] == x.shape[:1]), None):
        if isinstance((x := source).op, _WINDOWED):
            return False
    pending = [x]
    for y in pending:
        if y.op.filters_elements or _has_batch_padding(y):
            return True
        if not isinstance(y.op, _WINDOWED) and len(pending) < _MAX_VISITED_NODES:
            pending += [operand for operand in y.inputs if operand.inputs and operand not in pending]
    return False
