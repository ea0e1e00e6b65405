"""Normalization layers."""

from typing import Any

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.dims import normalize_axis
from batchconv.ops.elementwise import RSQRT, SQUARE
from batchconv.ops.reduce import MEAN
from batchconv.readers.keras.call import Call
from batchconv.readers.keras.formulas import (
    compute_moments,
    normalize_l2,
    normalize_moments,
    reshape_for_broadcast,
    resolve_axes,
)
from batchconv.readers.keras.registry import Config, layer


def _list_affine_weights(config: Config) -> list[str]:
    if config.get("rms_scaling"):
        return ["gamma"]
    return ["gamma"] * bool(config.get("scale", True)) + ["beta"] * bool(config.get("center", True))


def _list_batch_norm_weights(config: Config) -> list[str]:
    renorm = ["moving_stddev", "renorm_mean", "renorm_stddev"] if config.get("renorm") else []
    return [*_list_affine_weights(config), "moving_mean", "moving_variance", *renorm]


def _apply_affine(c: Call, y: Node, axes: list[int]) -> Node:
    if gamma := c.get_optional_weight("gamma"):
        y = c.b.mul(y, reshape_for_broadcast(c.b, gamma, y, axes))
    beta = c.get_optional_weight("beta")
    return c.b.add(y, reshape_for_broadcast(c.b, beta, y, axes)) if beta else y


@layer(
    "BatchNormalization",
    "BatchNormalizationV1",
    "BatchNormalizationV2",
    "SyncBatchNormalization",
    weights=_list_batch_norm_weights,
    ignores="momentum center scale synchronized fused renorm_clipping renorm_momentum",
    keeps_mask=True,
    floats=True,
)
def batch_normalization(c: Call, x: Node, *, axis: Any, epsilon: float, renorm: bool = False) -> Node:
    b, axes = c.b, resolve_axes(x, axis)
    if c.training and c.layer.config.get("trainable", True):
        if renorm or c.masks["x"] is not None:
            raise DiagnosticError("training=True is not supported with a mask or renorm=True")
        return _apply_affine(
            c, normalize_moments(b, x, [other for other in range(x.rank) if other not in axes], epsilon), axes
        )
    gain = b.emit(RSQRT, b.add(c.get_weight("moving_variance"), epsilon))
    gain = b.mul(gain, gamma) if (gamma := c.get_optional_weight("gamma")) else gain
    shift = b.sub(c.get_optional_weight("beta") or 0, b.mul(c.get_weight("moving_mean"), gain))
    if axes == [1] and x.rank > 2:  # use the preceding convolution's layout, so that the two fuse
        return b.apply_channels_last(x, True, lambda x: b.add(b.mul(x, gain), shift))
    return b.add(b.mul(x, reshape_for_broadcast(b, gain, x, axes)), reshape_for_broadcast(b, shift, x, axes))


@layer(
    "LayerNormalization",
    weights=_list_affine_weights,
    ignores="center scale",
    keeps_mask=True,
    floats=True,
    truncates=True,
)
def layer_normalization(c: Call, x: Node, *, axis: Any, epsilon: float, rms_scaling: bool = False) -> Node:
    b, axes = c.b, resolve_axes(x, axis)
    if rms_scaling:  # despite the name, Keras divides by the standard deviation
        return _apply_affine(c, b.mul(x, b.emit(RSQRT, b.add(compute_moments(b, x, axes)[1], epsilon))), axes)
    return _apply_affine(c, normalize_moments(b, x, axes, epsilon), axes)


@layer("RMSNormalization", weights=lambda config: ["scale"], floats=True, truncates=True)
def rms_normalization(c: Call, x: Node, *, axis: Any, epsilon: float) -> Node:
    b = c.b
    mean_square = b.reduce(MEAN, b.emit(SQUARE, x), resolve_axes(x, axis), keep_dims=True)
    return b.mul(b.mul(x, b.emit(RSQRT, b.add(mean_square, epsilon))), c.get_weight("scale"))


@layer(
    "GroupNormalization",
    weights=_list_affine_weights,
    ignores="center scale",
    keeps_mask=True,
    floats=True,
    truncates=True,
)
def group_normalization(c: Call, x: Node, *, groups: int, axis: int, epsilon: float) -> Node:
    if not c.keras3 and c.masks["x"] is not None:
        raise DiagnosticError("a masked input is not supported for Keras 2 files")
    b, position = c.b, normalize_axis(axis, x.rank)
    if axis < -1 or not isinstance(channels := x.shape[position], int):
        raise DiagnosticError(f"axis must be at least -1 and have a static length; got axis={axis} for {x.type}")
    groups = channels if groups == -1 else groups
    last = b.move_axis(x, position, -1)
    batch, *spatial, _ = sizes = b.get_dims(last)
    grouped = b.reshape(last, [batch, b.multiply_sizes(spatial), groups, channels // groups])
    y = b.reshape(normalize_moments(b, grouped, [1, 3], epsilon), sizes)
    return b.move_axis(_apply_affine(c, y, [x.rank - 1]), -1, position)


@layer("UnitNormalization", keeps_mask=True, floats=True)
def unit_normalization(c: Call, x: Node, *, axis: Any) -> Node:
    return normalize_l2(c.b, x, resolve_axes(x, axis), 1e-24 if c.keras3 else 1e-12)
