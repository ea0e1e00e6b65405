"""Canonicalizes equivalent encodings of an operator's options and operands to the form that its op uses."""

from collections.abc import Sequence

import numpy as np

from batchconv.builder import Builder
from batchconv.ir import Builtin, Node, NoValue, Op, QuantizationParameters, TensorType
from batchconv.ir.types import F32, I8, I16, I32, U8
from batchconv.ops.concatenation import OneHot, Pack
from batchconv.ops.elementwise import ADD, SUB
from batchconv.ops.linear import WeightedOp
from batchconv.ops.shape import Reshape, Squeeze

_AXIS_OF_RESULT = (Pack.name, OneHot.name)


def canonicalize_options(builtin: Builtin, operands: Sequence[Node], result: TensorType) -> Builtin:
    fields, x = dict(builtin.fields), operands[0]
    if builtin.code in (ADD.name, SUB.name) and result.dtype != I16:
        fields["potScaleInt16"] = False
    if "asymmetricQuantizeInputs" in fields:  # only hybrid kernels read it, and they are never decoded
        fields["asymmetricQuantizeInputs"] = False
    if "validateIndices" in fields:  # no kernel reads it
        fields["validateIndices"] = False
    if fields.get("axis", 0) < 0:
        fields["axis"] += len(result.shape) if builtin.code in _AXIS_OF_RESULT else x.rank
    if builtin.code == Squeeze.name and x.rank:
        axes = fields.get("squeezeDims")
        if axes is not None and len(axes):
            fields["squeezeDims"] = sorted({axis % x.rank for axis in axes.tolist()})
        elif all(isinstance(dim, int) for dim in x.shape):
            fields["squeezeDims"] = [axis for axis, dim in enumerate(x.shape) if dim == 1]
    return builtin._replace(fields=fields)


def has_masked_shrink_index(builtin: Builtin, operands: Sequence[Node]) -> bool:
    """Return whether an axis is in both `beginMask` and `shrinkAxisMask` with a possibly nonzero begin index.

    LiteRT then selects element 0, and TensorFlow the element at the begin index.
    """
    if not (shared_mask := builtin.fields.get("beginMask", 0) & builtin.fields.get("shrinkAxisMask", 0)):
        return False
    begin = operands[1].ints if len(operands) > 1 else None
    return begin is None or any(index and shared_mask >> axis & 1 for axis, index in enumerate(begin))


def canonicalize_operands(b: Builder, op: Op, builtin: Builtin, operands: Sequence[Node]) -> list[Node]:
    present = list(operands)
    while present and isinstance(present[-1].op, NoValue):
        present.pop()
    if isinstance(op, Reshape) and (len(present) == 1 or present[1].rank != 1 or present[1].dtype != I32):
        shape = builtin.fields.get("newShape")
        dims = [] if shape is None else shape.tolist()
        return [present[0], b.ints([] if dims == [0] else dims)]  # old files encode a scalar shape as [0]
    if isinstance(op, WeightedOp) and len(present) == op.operand_indices[2]:
        x, weights = present[op.operand_indices[0]], present[op.operand_indices[1]]
        if weights.constant_data is not None and weights.constant_data.size and weights.rank > op.channel_axis:
            return [*present, *_create_zero_bias(b, x, weights, weights.constant_data.shape[op.channel_axis])]
        if weights.dtype == F32:
            return [*present, b.create_zero_bias(weights, op.channel_axis)]
    return present


def _create_zero_bias(b: Builder, x: Node, weights: Node, channels: int) -> list[Node]:
    if weights.dtype == F32:
        return [b.const(np.zeros(channels, F32))]
    if x.type.quant is None or weights.type.quant is None or x.dtype not in (I8, U8):
        return []
    scales = tuple(x.type.quant.scales[0] * scale for scale in weights.type.quant.scales)
    return [b.const(np.zeros(channels, I32), quant=QuantizationParameters(scales, (0,) * len(scales)))]
