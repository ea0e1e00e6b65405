"""Color space conversions and color adjustments."""

from batchconv.builder import Builder
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.dims import can_equal
from batchconv.ops import elementwise as ops
from batchconv.ops.reduce import MEAN
from batchconv.readers.tensorflow.registry import importer


def _split_channels(b: Builder, x: Node) -> list[Node]:
    if not x.rank or not can_equal(x.shape[-1], 3):
        raise DiagnosticError(f"the input must have 3 channels; got {x.type}")
    return [b.narrow(x, -1, channel, channel + 1) for channel in range(3)]


def _to_hsv(b: Builder, x: Node) -> tuple[Node, Node, Node]:
    red, green, blue = _split_channels(b, x)
    value = b.maximum(b.maximum(red, green), blue)
    chroma = b.sub(value, b.minimum(b.minimum(red, green), blue))

    def divide_or_zero(numerator: Node, denominator: Node) -> Node:
        """Return `numerator / denominator`, or 0 where `denominator` <= 0.

        No intermediate is NaN, so ranges can be calibrated.
        """
        positive = b.binary(ops.GREATER, denominator, 0)
        return b.div(b.select(positive, numerator, 0), b.select(positive, denominator, 1))

    def compute_sector_hue(first: Node, second: Node, start: int) -> Node:
        return b.add(b.sub(first, second), b.mul(chroma, start))

    sector_hue = b.select(
        b.binary(ops.EQUAL, green, value), compute_sector_hue(blue, red, 2), compute_sector_hue(red, green, 4)
    )
    hue = b.div(divide_or_zero(b.select(b.binary(ops.EQUAL, red, value), b.sub(green, blue), sector_hue), chroma), 6)
    return b.select(b.binary(ops.LESS, hue, 0), b.add(hue, 1), hue), divide_or_zero(chroma, value), value


def _compute_saturated_rgb(b: Builder, hue: Node) -> Node:
    distance = b.emit(ops.ABS, b.sub(b.mul(hue, 6), b.const([3, 2, 4], hue.dtype)))
    return b.clamp(b.add(b.mul(distance, b.const([1, -1, -1], hue.dtype)), b.const([-1, 2, 2], hue.dtype)), 0, 1)


def _to_rgb(b: Builder, hue: Node, saturation: Node, value: Node) -> Node:
    return b.mul(b.add(b.mul(b.sub(_compute_saturated_rgb(b, hue), 1), saturation), 1), value)


@importer("RGBToHSV")
def rgb_to_hsv(b: Builder, x: Node) -> Node:
    return b.concat(_to_hsv(b, x), -1)


@importer("HSVToRGB")
def hsv_to_rgb(b: Builder, x: Node) -> Node:
    return _to_rgb(b, *_split_channels(b, x))


@importer("AdjustHue")
def adjust_hue(b: Builder, x: Node, delta: Node) -> Node:
    """Preserve each pixel's minimum and maximum channel values, regardless of sign."""
    hue, _, maximum = _to_hsv(b, x)
    red, green, blue = _split_channels(b, x)
    minimum = b.minimum(b.minimum(red, green), blue)
    rotated_hue = b.binary(ops.FLOOR_MOD, b.add(hue, b.cast(delta, x.dtype)), 1)
    return b.add(b.mul(_compute_saturated_rgb(b, rotated_hue), b.sub(maximum, minimum)), minimum)


@importer("AdjustSaturation")
def adjust_saturation(b: Builder, x: Node, scale: Node) -> Node:
    hue, saturation, value = _to_hsv(b, x)
    return _to_rgb(b, hue, b.clamp(b.mul(saturation, b.cast(scale, x.dtype)), 0, 1), value)


@importer("AdjustContrastv2")
def adjust_contrast(b: Builder, x: Node, factor: Node) -> Node:
    mean = b.reduce(MEAN, x, [-3, -2], keep_dims=True)
    return b.add(b.mul(b.sub(x, mean), b.cast(factor, x.dtype)), mean)


@importer("AdjustContrast")
def adjust_contrast_and_clamp(b: Builder, x: Node, factor: Node, low: Node, high: Node) -> Node:
    return b.clamp(adjust_contrast(b, b.cast(x, factor.dtype), factor), low, high)
