"""Convolution and pooling layers."""

from collections.abc import Callable
from typing import Any

from batchconv.builder import Size
from batchconv.decompositions import convolutions as conv
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.types import BOOL, F32
from batchconv.ops.common import require_rank
from batchconv.ops.convolution import AveragePool2D, MaxPool2D
from batchconv.ops.reduce import MEAN, REDUCE_MAX, SUM
from batchconv.ops.windows import Padding, create_windows
from batchconv.readers.keras.activations import apply_activation
from batchconv.readers.keras.call import Call
from batchconv.readers.keras.formulas import expand_mask, is_channels_first
from batchconv.readers.keras.registry import append_optional_bias, expand_ranks, layer, to_list

# These settings follow from the weight shapes.
SHAPE_SETTINGS = "filters kernel_size use_bias groups depth_multiplier rank"


def parse_padding(padding: str) -> Padding:
    if padding.upper() not in Padding.__members__:
        raise DiagnosticError(f"the padding {padding!r} is not supported")
    return Padding[padding.upper()]


def parse_window(
    kernel: Node, strides: Any, dilation_rate: Any, padding: str
) -> tuple[conv.Ints, conv.Ints, conv.Margins]:
    steps, dilations = tuple(to_list(strides, kernel.rank - 2)), tuple(to_list(dilation_rate, kernel.rank - 2))
    if padding == "causal":
        return (
            steps,
            dilations,
            [(w.extent - 1, 0) for w in create_windows(kernel.shape, steps, dilations, Padding.VALID)],
        )
    return steps, dilations, parse_padding(padding)


def get_kernel(c: Call, name: str) -> Node:
    """Return the kernel `name`, flipped for Theano, which convolves where the other backends cross-correlate."""
    kernel = c.get_weight(name)
    return c.b.reverse(kernel, *range(kernel.rank - 2)) if c.walker.file.backend == "theano" else kernel


def _apply_with_bias_and_activation(
    c: Call, x: Node, data_format: str | None, activation: Any, compute: Callable[[Node], Node]
) -> Node:
    return apply_activation(
        c, c.b.apply_channels_last(x, is_channels_first(data_format), lambda x: c.add_bias(compute(x))), activation
    )


@layer(*expand_ranks("Conv{}"), weights=append_optional_bias("kernel"), ignores=SHAPE_SETTINGS, floats=True)
def convolution(
    c: Call, x: Node, *, strides: Any, padding: str, dilation_rate: Any, activation: Any, data_format: str | None = None
) -> Node:
    kernel = get_kernel(c, "kernel")
    window = parse_window(kernel, strides, dilation_rate, padding)
    return _apply_with_bias_and_activation(
        c, x, data_format, activation, lambda x: conv.convolve(c.b, x, kernel, *window)
    )


@layer(
    "DepthwiseConv1D",
    "DepthwiseConv2D",
    weights=append_optional_bias("depthwise_kernel"),
    ignores=SHAPE_SETTINGS,
    floats=True,
)
@layer(
    "SeparableConv1D",
    "SeparableConv2D",
    weights=append_optional_bias("depthwise_kernel", "pointwise_kernel"),
    ignores=SHAPE_SETTINGS,
    floats=True,
)
def depthwise(
    c: Call,
    x: Node,
    *,
    strides: Any,
    padding: str,
    activation: Any,
    dilation_rate: Any = 1,
    data_format: str | None = None,
) -> Node:
    kernel, pointwise = get_kernel(c, "depthwise_kernel"), c.get_optional_weight("pointwise_kernel")

    def compute(x: Node) -> Node:
        y = conv.convolve_depthwise(c.b, x, kernel, *parse_window(kernel, strides, dilation_rate, padding))
        return y if pointwise is None else conv.convolve(c.b, y, pointwise, *parse_window(pointwise, 1, 1, "valid"))

    return _apply_with_bias_and_activation(c, x, data_format, activation, compute)


@layer(*expand_ranks("Conv{}Transpose"), weights=append_optional_bias("kernel"), ignores=SHAPE_SETTINGS, floats=True)
def transposed_convolution(
    c: Call,
    x: Node,
    *,
    strides: Any,
    padding: str,
    activation: Any,
    dilation_rate: Any = 1,
    output_padding: Any = None,
    data_format: str | None = None,
) -> Node:
    b, kernel, mode = c.b, get_kernel(c, "kernel"), parse_padding(padding)
    steps, dilations, _ = parse_window(kernel, strides, dilation_rate, padding)
    windows = create_windows(kernel.shape, steps, dilations, mode)

    def compute(x: Node) -> Node:
        lengths: list[Size] = []
        for length, window, extra in zip(b.get_dims(x)[1:], windows, to_list(output_padding, len(windows))):
            if extra is None:
                lengths.append(conv.compute_transposed_length(b, length, window))
            else:
                last = window.extent if mode is Padding.VALID else window.extent % 2
                lengths.append(conv.scale_size(b, length, window.stride, last + extra - window.stride))
        return conv.convolve_transposed(b, x, kernel, lengths, steps, dilations, mode)

    return _apply_with_bias_and_activation(c, x, data_format, activation, compute)


def _select_pool_op(c: Call, x: Node) -> tuple[type[MaxPool2D | AveragePool2D], Node]:
    return (MaxPool2D, x) if "Max" in c.layer.kind else (AveragePool2D, c.b.cast(x, F32))


@layer(*expand_ranks("MaxPooling{}", "AveragePooling{}"))
def pooling(c: Call, x: Node, *, pool_size: Any, strides: Any, padding: str, data_format: str | None = None) -> Node:
    kind, x = _select_pool_op(c, x)
    size, steps = tuple(to_list(pool_size, x.rank - 2)), tuple(to_list(strides or pool_size, x.rank - 2))
    mode = parse_padding(padding)
    return c.b.apply_channels_last(
        x, is_channels_first(data_format), lambda x: conv.pool(c.b, kind, x, size, steps, mode)
    )


def _get_spatial_axes(x: Node, data_format: str | None) -> range:
    return range(2, x.rank) if is_channels_first(data_format) else range(1, x.rank - 1)


def _cast_for_mean(c: Call, x: Node) -> Node:
    """Cast `x` for a mean. Keras 2 computes the mean of integers in their dtype."""
    return c.b.cast(x, F32) if c.keras3 or x.dtype == BOOL else x


@layer(*expand_ranks("GlobalMaxPooling{}"), "GlobalAveragePooling2D", "GlobalAveragePooling3D")
def global_pooling(c: Call, x: Node, *, data_format: str | None = None, keepdims: bool = False) -> Node:
    op, x = (REDUCE_MAX, x) if "Max" in c.layer.kind else (MEAN, _cast_for_mean(c, x))
    return c.b.reduce(op, x, _get_spatial_axes(x, data_format), keepdims)


@layer("GlobalAveragePooling1D")
def masked_average(
    c: Call, x: Node, mask: Node | None = None, *, data_format: str | None = None, keepdims: bool = False
) -> Node:
    require_rank(x, 3, "input")
    b, axes = c.b, _get_spatial_axes(x, data_format)
    if mask is None:
        return b.reduce(MEAN, _cast_for_mean(c, x), axes, keepdims)
    x, mask = b.cast(x, F32), b.move_axis(expand_mask(b, mask, 3), 1, axes[0])
    return b.div(b.reduce(SUM, b.select(mask, x, 0), axes, keepdims), b.reduce(SUM, b.cast(mask, F32), axes, keepdims))


@layer(*expand_ranks("AdaptiveMaxPooling{}", "AdaptiveAveragePooling{}"))
def adaptive_pooling(c: Call, x: Node, *, output_size: Any, data_format: str | None = None) -> Node:
    sizes = []
    for axis, count in zip(_get_spatial_axes(x, data_format), to_list(output_size, x.rank - 2)):
        if not isinstance(length := x.shape[axis], int) or length % count:
            raise DiagnosticError(f"an axis of length {length} does not divide evenly into {count} windows")
        sizes.append(length // count)
    (kind, x), size = _select_pool_op(c, x), tuple(sizes)
    channels_first = is_channels_first(data_format)
    return c.b.apply_channels_last(x, channels_first, lambda x: conv.pool(c.b, kind, x, size, size, Padding.VALID))
