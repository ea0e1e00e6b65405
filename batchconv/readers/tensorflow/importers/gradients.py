"""The gradients that appear in models which differentiate at inference time."""

import itertools

import numpy as np

from batchconv.builder import Builder
from batchconv.ir import Node
from batchconv.ir.dims import normalize_axis
from batchconv.ops import elementwise as ops
from batchconv.readers.tensorflow.importers.slicing import strided_slice_update
from batchconv.readers.tensorflow.registry import importer


@importer("SigmoidGrad", any_rank=True)
def sigmoid_grad(b: Builder, y: Node, gradient: Node) -> Node:
    return b.mul(b.mul(gradient, y), b.sub(1, y))


@importer("TanhGrad", any_rank=True)
def tanh_grad(b: Builder, y: Node, gradient: Node) -> Node:
    return b.mul(gradient, b.sub(1, b.mul(y, y)))


@importer("SqrtGrad", any_rank=True)
def sqrt_grad(b: Builder, y: Node, gradient: Node) -> Node:
    return b.select(b.binary(ops.EQUAL, gradient, 0), 0, b.div(b.mul(gradient, 0.5), y))


@importer("RsqrtGrad", any_rank=True)
def rsqrt_grad(b: Builder, y: Node, gradient: Node) -> Node:
    return b.mul(b.mul(b.mul(gradient, y), -0.5), b.mul(y, y))


@importer("ReciprocalGrad", "InvGrad", any_rank=True)
def reciprocal_grad(b: Builder, y: Node, gradient: Node) -> Node:
    return b.emit(ops.NEG, b.mul(gradient, b.mul(y, y)))


@importer("ReluGrad", any_rank=True)
def relu_grad(b: Builder, gradient: Node, x: Node) -> Node:
    return b.select(b.binary(ops.GREATER, x, 0), gradient, 0)


@importer("SoftplusGrad", any_rank=True)
def softplus_grad(b: Builder, gradient: Node, x: Node) -> Node:
    return b.mul(gradient, b.emit(ops.LOGISTIC, x))


@importer("Relu6Grad", any_rank=True)
def relu6_grad(b: Builder, gradient: Node, x: Node) -> Node:
    return b.select(b.binary(ops.LESS, x, 6), relu_grad(b, gradient, x), 0)


@importer("LeakyReluGrad", any_rank=True)
def leaky_relu_grad(b: Builder, gradient: Node, x: Node, *, alpha: float = 0.2) -> Node:
    return b.select(b.binary(ops.GREATER, x, 0), gradient, b.mul(gradient, alpha))


@importer("SoftsignGrad", any_rank=True)
def softsign_grad(b: Builder, gradient: Node, x: Node) -> Node:
    return b.div(gradient, b.emit(ops.SQUARE, b.add(b.emit(ops.ABS, x), 1)))


@importer("ConcatOffset")
def concat_offset(b: Builder, axis: Node, first: Node, *rest: Node) -> list[Node]:
    """Return the offset of each input in a concatenation, from the inputs' shapes."""
    rank = len(first.get_elements("shape"))
    axis_mask = b.const(np.arange(rank) == normalize_axis(axis.require_int("axis"), rank), first.dtype)
    lengths = [b.mul(shape, axis_mask) for shape in (first, *rest)[:-1]]
    return list(itertools.accumulate(lengths, b.add, initial=b.const([0] * rank, first.dtype)))


@importer("StridedSliceGrad")
def strided_slice_grad(
    b: Builder,
    shape: Node,
    begin: Node,
    end: Node,
    strides: Node,
    gradient: Node,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Node:
    masks = {"begin_mask": begin_mask, "end_mask": end_mask, "ellipsis_mask": ellipsis_mask}
    masks |= {"new_axis_mask": new_axis_mask, "shrink_axis_mask": shrink_axis_mask}
    return strided_slice_update(b, b.full(shape, 0, gradient.dtype), begin, end, strides, gradient, **masks)
