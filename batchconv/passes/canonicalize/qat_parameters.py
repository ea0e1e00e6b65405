"""CopyMinMaxAndQuantizationRelatedFields: preserving the QAT parameters of weights through constant folding.

Only a conversion that quantizes has FakeQuant nodes on constants. Other rules do not treat them as constants.
"""

from dataclasses import replace

import numpy as np

from batchconv.builder import Builder
from batchconv.ir import Node
from batchconv.ir.types import F32
from batchconv.ops.linear import BatchMatMul, FullyConnected
from batchconv.ops.quantization import FakeQuant
from batchconv.ops.shape import ExpandDims, Reshape, Squeeze, Transpose
from batchconv.ops.slicing import Slice, StridedSlice
from batchconv.passes.rewriter import rewrite_rule
from gpu_kernels import HostArray


def match_fake_quantized_weights(node: Node) -> tuple[FakeQuant, HostArray] | None:
    """Return the FakeQuant op and its result, if `node` is a fake-quantized constant."""
    if isinstance(node.op, FakeQuant) and (value := node.inputs[0].value) is not None:
        return node.op, np.asarray(node.op.evaluate(np, value), F32)
    return None


@rewrite_rule(Transpose, Reshape, ExpandDims, Squeeze, Slice, StridedSlice)
def copy_min_max_and_quantization_related_fields(b: Builder, node: Node) -> Node | None:
    x, *rest = node.inputs
    if (
        not isinstance(x.op, FakeQuant)
        or not all(y.is_constant for y in rest)
        or not (matched := match_fake_quantized_weights(x))
    ):
        return None
    (fake_quant, values), arguments = matched, [y.value for y in rest]
    moved = b.const(node.op.evaluate(np, values, *arguments))
    if not fake_quant.per_channel or 0 in moved.shape:
        return b.emit(fake_quant, moved)
    channel_indices = np.arange(len(fake_quant.scales)).reshape(-1, *[1] * (x.rank - 1 - fake_quant.axis))
    channel_indices = np.asarray(node.op.evaluate(np, np.broadcast_to(channel_indices, values.shape), *arguments))
    for axis in range(channel_indices.ndim):
        rows = np.moveaxis(channel_indices, axis, 0).reshape(channel_indices.shape[axis], -1)
        if (rows == rows[:, :1]).all():
            scales, lowest, highest = (
                tuple(field[n] for n in rows[:, 0])
                for field in (fake_quant.scales, fake_quant.lowest, fake_quant.highest)
            )
            return b.emit(replace(fake_quant, scales=scales, lowest=lowest, highest=highest, axis=axis), moved)
    return moved  # no axis maps to the channels, but the values are already fake-quantized


@rewrite_rule(BatchMatMul)
def convert_qat_matmul_to_fully_connected(b: Builder, node: Node) -> Node | None:
    match node:
        case Node(BatchMatMul(False, transposed), [x, Node(FakeQuant(), [stored]) as y]):
            if stored.is_constant and y.rank == 2 and 0 not in y.shape:
                weights = y if transposed else b.transpose(y, (1, 0))
                return b.emit(FullyConnected(keep_dims=x.rank > 2), x, weights, b.create_zero_bias(weights, 0))
    return None
