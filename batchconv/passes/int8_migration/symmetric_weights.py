"""Converting uint8 weights to the symmetric weights that int8 kernels require.

After subtracting the zero point, nearly all weights fit int8. A channel with an outlier gets a larger scale. If that
error would affect the output, the layer reads the outlier's input channel twice and splits the weight, which is exact.
"""

from typing import NamedTuple

import numpy as np

from batchconv.builder import Builder, Pass
from batchconv.ir import Node, QuantizationParameters
from batchconv.ir.dims import replace_axis
from batchconv.ir.types import F32, I8, I32
from batchconv.ops.concatenation import Concat
from batchconv.ops.linear import FullyConnected, WeightedOp
from batchconv.ops.slicing import Slice
from batchconv.targets import xnnpack
from gpu_kernels import HostArray

_INT8_MAX = 127
_MAX_SEARCHED_WEIGHTS = 64  # in a larger channel, all scales give similar rounding errors
_SEARCHED_SCALES = np.linspace(1, 1.25, 128)
_TYPICAL_INPUT_STEPS = 64
_MAX_SLICES = xnnpack.MAX_CONCATENATION_INPUTS - 1


class _Rescaled(NamedTuple):
    levels: HostArray  # a row for each output channel
    widening: HostArray  # of the scale: for each row, or one for all
    error: float  # the maximum L2 norm of a row's errors, in units of the original scale


def convert_to_symmetric_weights(b: Builder, layer: Node, x: Node) -> tuple[Node, Node, Node]:
    """Return the int8 input, weights and bias of the uint8 `layer`, whose input in int8 is `x`."""
    op = layer.op
    assert isinstance(op, WeightedOp)
    _, weights, bias = op.get_input_weights_bias(layer.inputs)
    stored, offsets, quant, options = weights.value, bias.value, weights.type.quant, b.context.options
    assert stored is not None and offsets is not None and quant and x.type.quant and layer.type.quant
    input_scale, is_dense = x.type.quant.scales[0], isinstance(op, FullyConnected)
    per_channel = options.per_channel and (not is_dense or b.target.supports_dense_channel_scales)
    centred = np.moveaxis(stored, op.channel_axis, 0).astype(F32) - quant.zero_points[0]
    rescaled = _rescale_weights(centred, per_channel)
    is_error_significant = (
        rescaled.error * quant.scales[0] * input_scale * _TYPICAL_INPUT_STEPS > layer.type.quant.scales[0]
    )
    if is_error_significant and options.accuracy_guard and op.channel_axis == 0 and x.shape[-1] == centred.shape[-1]:
        x, centred = _split_outlier_channels(b, x, centred)
        rescaled = _rescale_weights(centred, per_channel)
        b.remarks.record_applied(Pass.MIGRATE_TO_INT8, "layers kept exact by reading a channel twice")
    widening = rescaled.widening[:1] if is_dense and (rescaled.widening == 1).all() else rescaled.widening
    scales, zeros = (quant.scales[0] * widening).astype(F32), (0,) * len(widening)
    origin, b.origin = b.origin, weights.origin
    levels = np.moveaxis(rescaled.levels.astype(I8).reshape(centred.shape), 0, op.channel_axis)
    weights = b.const(
        levels, quant=QuantizationParameters(tuple(scales.tolist()), zeros, op.channel_axis if len(zeros) > 1 else 0)
    )
    b.origin = bias.origin
    bias_quant = QuantizationParameters(tuple((scales * np.float32(input_scale)).tolist()), zeros)
    bias = b.const(np.rint(offsets / widening).astype(I32), quant=bias_quant)
    b.origin = origin
    return x, weights, bias


def _split_outlier_channels(b: Builder, x: Node, centred: HostArray) -> tuple[Node, HostArray]:
    """Return `x` with the outliers' channels appended, and weights whose appended channels hold the clipped
    remainder.
    """
    clipped = np.clip(centred, -_INT8_MAX, _INT8_MAX)
    rest = np.clip(centred - clipped, -_INT8_MAX, _INT8_MAX)  # a weight of 255 is still off by one
    channels = np.flatnonzero(rest.reshape(-1, rest.shape[-1]).any(0))
    split_indices = np.sort(np.argsort(-np.diff(channels), kind="stable")[: _MAX_SLICES - 1]) + 1
    runs = [slice(int(run[0]), int(run[-1]) + 1) for run in np.split(channels, split_indices)]
    parts, leading = [x], [dim if isinstance(dim, int) else -1 for dim in x.shape[:-1]]
    for run in runs:
        bounds = b.ints([0] * len(leading) + [run.start]), b.ints([*leading, run.stop - run.start])
        parts.append(b.create_node(Slice(), [x, *bounds], x.type.replace_shape((*x.shape[:-1], run.stop - run.start))))
    weights = np.concatenate([clipped, *(rest[..., run] for run in runs)], -1)
    axis = x.rank - 1
    return b.create_node(
        Concat(axis), parts, x.type.replace_shape(replace_axis(x.shape, axis, weights.shape[-1]))
    ), weights


def _rescale_weights(centred: HostArray, per_channel: bool) -> _Rescaled:
    rows = centred.reshape(len(centred), -1)
    widening = _compute_scale_factors(rows if per_channel else rows.reshape(1, -1))
    factors = widening[:, None].astype(F32)
    levels = _round_rows(rows / factors)
    return _Rescaled(levels, widening, float(np.linalg.norm(levels * factors - rows, axis=1).max()))


def _compute_scale_factors(rows: HostArray) -> HostArray:
    """Return the factor by which each row's scale must grow. For a short row, minimize the rounding error."""
    factors: HostArray = np.maximum(np.abs(rows).max(1).astype(np.float64) / _INT8_MAX, 1)
    if rows.shape[1] <= _MAX_SEARCHED_WEIGHTS:
        for row in np.flatnonzero(factors > 1):
            candidates = factors[row] * _SEARCHED_SCALES[:, None]
            errors = np.square(np.rint(rows[row] / candidates) * candidates - rows[row]).sum(1)
            factors[row] = candidates[errors.argmin(), 0]
    return factors


def _round_rows(rows: HostArray) -> HostArray:
    """Round `rows` so that each row's errors sum to about zero, because activations mostly have one sign."""
    levels: HostArray = np.rint(rows)
    errors = rows - levels
    excess = np.rint(errors.sum(1)).astype(int)
    for row in np.flatnonzero(excess):
        step = np.sign(excess[row])
        levels[row, np.argsort(-step * errors[row], kind="stable")[: abs(excess[row])]] += step
    return np.clip(levels, -_INT8_MAX, _INT8_MAX)
