"""Numeric and image preprocessing layers. Augmentation layers are the identity at inference."""

from typing import Any

import numpy as np

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.types import F32, I32, I64
from batchconv.ops import elementwise as ops
from batchconv.ops.common import require_rank
from batchconv.ops.reduce import REDUCE_MAX, SUM
from batchconv.readers.keras.call import Call
from batchconv.readers.keras.dtype_policies import create_policy_error
from batchconv.readers.keras.formulas import is_channels_first, one_hot, reshape_for_broadcast, resolve_axes, to_node
from batchconv.readers.keras.images import crop_center, get_image_size, resize_image
from batchconv.readers.keras.registry import PolicyCast, Tensor, get_policy_dtype, layer, to_list

_EPSILON = 1e-7
_BOUNDING_BOX_SETTING = "bounding_box_format"
_AUGMENTATIONS = (
    "AugMix CutMix MixUp RandAugment RandomBrightness RandomColorDegeneration RandomColorJitter RandomContrast "
    "RandomElasticTransform RandomErasing RandomFlip RandomGaussianBlur RandomGrayscale RandomHeight RandomHue "
    "RandomInvert RandomPerspective RandomPosterization RandomRotation RandomSaturation RandomSharpness RandomShear "
    "RandomTranslation RandomWidth RandomZoom"
)
_AUGMENTATION_SETTINGS = (
    "all_ops alpha brightness_factor chain_depth contrast_factor data_format factor fill_mode fill_value height_factor "
    "hue_factor interpolation kernel_size mode num_chains num_ops saturation_factor scale sigma value_range "
    f"width_factor x_factor y_factor {_BOUNDING_BOX_SETTING}"
)


@layer(*_AUGMENTATIONS.split(), ignores=_AUGMENTATION_SETTINGS, floats=True, policy_cast=PolicyCast.ALL)
def augmentation(c: Call, x: Node) -> Node:
    c.reject_training()
    return x


@layer("Rescaling", floats=True, policy_cast=PolicyCast.ALL)
def rescaling(c: Call, x: Node, *, scale: Any, offset: Any = 0) -> Tensor:
    b = c.b
    y = b.add(b.mul(x, b.cast(to_node(b, scale), x.dtype)), b.cast(to_node(b, offset), x.dtype))
    if len(y.shape) != len(x.shape) or any(new != old for new, old in zip(y.shape[1:], x.shape[1:]) if old != 1):
        raise DiagnosticError(f"scale and offset must broadcast to the input {x.type}; the result would be {y.type}")
    return Tensor(y, c.masks["x"] if c.keras3 else None)


@layer(
    "Normalization",
    weights=lambda config: ["mean", "variance", "count"] if config.get("mean") is None else [],
    floats=True,
)
def normalization(
    c: Call, x: Node, *, axis: Any, mean: Any = None, variance: Any = None, invert: bool = False
) -> Tensor:
    b, axes = c.b, resolve_axes(x, [] if axis is None else axis)

    def get_statistic(name: str, config_value: Any) -> Node:
        if config_value is None:
            return reshape_for_broadcast(b, c.get_weight(name), x, axes)
        values = np.asarray(config_value, F32)
        if values.size == 1:
            return b.const(values.reshape(()))
        constant = (
            b.const(values)
            if values.ndim > len(axes)
            else b.broadcast_to(b.const(values), [b.get_dim(x, a) for a in axes])
        )
        return reshape_for_broadcast(b, constant, x, axes)

    center, deviation = (
        get_statistic("mean", mean),
        b.maximum(b.emit(ops.SQRT, get_statistic("variance", variance)), _EPSILON),
    )
    y = b.add(b.mul(x, deviation), center) if invert else b.div(b.sub(x, center), deviation)
    return Tensor(y, c.masks["x"] if c.keras3 else None)


def _require_float_policy(x: Node, interpolation: str = "bilinear") -> None:
    """Keras rounds or truncates interpolated values, so a last-bit difference in LiteRT would change the integer."""
    if x.dtype != F32:
        raise create_policy_error(x.dtype, f"{interpolation} interpolation")


@layer("Resizing", ignores=_BOUNDING_BOX_SETTING, floats=True, policy_cast=PolicyCast.ALL)
def resizing(
    c: Call,
    x: Node,
    *,
    height: int,
    width: int,
    interpolation: str,
    antialias: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    fill_mode: str = "constant",
    fill_value: float = 0,
    data_format: str | None = None,
) -> Node:
    aspect_ratio_settings = crop_to_aspect_ratio, pad_to_aspect_ratio, fill_mode, fill_value
    if interpolation != "nearest":
        _require_float_policy(x, interpolation)
    return resize_image(c.b, x, [height, width], interpolation, antialias, *aspect_ratio_settings, data_format)


@layer("CenterCrop", ignores=_BOUNDING_BOX_SETTING, floats=True, policy_cast=PolicyCast.ALL)
def center_crop(c: Call, x: Node, *, height: int, width: int, data_format: str | None = None) -> Node:
    """Crop `x`, or upscale it if it is too small. Keras 3 assumes that a dynamic size is large enough."""
    require_rank(x, 4, "input")

    def compute(x: Node) -> Node:
        lengths = x.shape[1:3] if c.keras3 else get_image_size(x)
        if any(
            isinstance(length, int) and length < crop_length for length, crop_length in zip(lengths, (height, width))
        ):
            _require_float_policy(x)
            return resize_image(c.b, x, [height, width], crop_to_aspect_ratio=True)
        return crop_center(c.b, x, height, width)

    return c.b.apply_channels_last(x, is_channels_first(data_format), compute)


@layer("RandomCrop", ignores=f"{_BOUNDING_BOX_SETTING} data_format", floats=True, policy_cast=PolicyCast.ALL)
def random_crop(c: Call, x: Node, *, height: int, width: int) -> Node:
    c.reject_training()
    if (3, 6) <= c.version < (3, 8):
        raise DiagnosticError(
            "RandomCrop is not supported for Keras 3.6 and 3.7, which crop differently from other versions",
            "Use CenterCrop.",
        )
    if c.version >= (3, 8):
        return x
    _require_float_policy(x)
    return resize_image(c.b, x, [height, width], crop_to_aspect_ratio=True)


def encode_categories(c: Call, x: Node, mode: str, depth: int) -> Node:
    b = c.b
    if mode == "one_hot":
        return one_hot(b, b.squeeze(x, -1) if x.rank > 1 and x.shape[-1] == 1 else x, depth)
    if mode not in ("multi_hot", "binary", "count") or x.rank != 2:
        raise DiagnosticError(f"the output mode {mode!r} is not supported for {x.type}")
    return b.reduce(SUM if mode == "count" else REDUCE_MAX, one_hot(b, x, depth), [1])


@layer("CategoryEncoding", policy_cast=PolicyCast.NONE)
def category_encoding(c: Call, x: Node, *, num_tokens: int, output_mode: str) -> Node:
    dtype = get_policy_dtype(c.layer.config.get("dtype"))
    return c.b.cast(encode_categories(c, x, output_mode, num_tokens), dtype if dtype.kind in "biu" else F32)


@layer("Discretization", ignores="num_bins epsilon", floats=True, policy_cast=PolicyCast.NONE)
def discretization(c: Call, x: Node, *, bin_boundaries: Any, output_mode: str = "int") -> Node:
    if bin_boundaries is None:
        raise DiagnosticError(
            "the file does not contain the bin boundaries", "Pass them to the layer as `bin_boundaries`."
        )
    b, boundaries = c.b, np.asarray(to_list(bin_boundaries), F32).ravel()
    dtype = get_policy_dtype(c.layer.config.get("dtype"))
    if c.version >= (3, 13) and dtype.kind in "biu":  # `predict` casts the input to it, and an eager call does not
        raise create_policy_error(dtype)
    exceeds_boundary = b.binary(ops.GREATER_EQUAL, b.expand_dims(x, -1), b.const(boundaries))
    bins = b.reduce(SUM, b.cast(exceeds_boundary, I32), [x.rank])
    if output_mode != "int":
        return b.cast(
            encode_categories(c, bins, output_mode, len(boundaries) + 1), dtype if dtype.kind in "biu" else F32
        )
    return b.cast(bins, dtype if dtype.kind in "iu" else I32 if c.keras3 else I64)
