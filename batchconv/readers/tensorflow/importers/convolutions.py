"""Convolutions and their transposes."""

from collections.abc import Callable

import numpy as np

from batchconv.builder import Builder
from batchconv.decompositions import convolutions as build
from batchconv.decompositions.convolutions import Ints, Margins
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ops.common import require_rank
from batchconv.readers.tensorflow.importers.layout import get_spatial_values, is_channels_first, parse_padding
from batchconv.readers.tensorflow.registry import importer

Convolve = Callable[[Builder, Node, Node, Ints, Ints, Margins], Node]


def _register_convolution(op: str, default_format: str, convolve: Convolve) -> Callable[..., Node]:
    @importer(op)
    def convolution(
        b: Builder,
        x: Node,
        filters: Node,
        *,
        strides: Ints,
        padding: str,
        explicit_paddings: Ints = (),
        data_format: str = default_format,
        dilations: Ints = (),
    ) -> Node:
        require_rank(x, len(data_format), "input")
        geometry = _parse_geometry(strides, dilations, padding, explicit_paddings, data_format)
        return b.apply_channels_last(x, is_channels_first(data_format), lambda x: convolve(b, x, filters, *geometry))

    return convolution


def _parse_geometry(
    strides: Ints, dilations: Ints, padding: str, explicit: Ints, data_format: str
) -> tuple[Ints, Ints, Margins]:
    return (
        get_spatial_values(strides, data_format, "strides"),
        get_spatial_values(dilations or (1,) * len(data_format), data_format, "dilations"),
        parse_padding(padding, explicit, data_format),
    )


conv_2d = _register_convolution("Conv2D", "NHWC", build.convolve)
_register_convolution("Conv3D", "NDHWC", build.convolve)
depthwise_conv_2d = _register_convolution("DepthwiseConv2dNative", "NHWC", build.convolve_depthwise)


@importer("Conv")
def conv(
    b: Builder,
    x: Node,
    filters: Node,
    *,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    data_format: str = "CHANNELS_LAST",
    dilations: Ints = (),
    batch_dims: int = 1,
) -> Node:
    """The `groups` attribute is ignored, because the operand shapes determine it."""
    axes = "DHW"[5 - filters.rank :]
    layout = {"CHANNELS_LAST": f"N{axes}C", "CHANNELS_FIRST": f"NC{axes}"}.get(data_format, data_format)
    require_rank(x, batch_dims + filters.rank - 1, "input")
    batch, rest = b.get_dims(x)[:batch_dims], b.get_dims(x)[batch_dims:]
    geometry = _parse_geometry(strides, dilations, padding, explicit_paddings, layout)
    flat = b.reshape(x, [b.multiply_sizes(batch), *rest])
    y = b.apply_channels_last(flat, is_channels_first(layout), lambda x: build.convolve(b, x, filters, *geometry))
    return b.reshape(y, [*batch, *b.get_dims(y)[1:]])


def _register_transposed(op: str, default_format: str, depthwise: bool = False) -> None:
    @importer(op)
    def transposed(
        b: Builder,
        sizes: Node,
        filters: Node,
        x: Node,
        *,
        strides: Ints,
        padding: str,
        explicit_paddings: Ints = (),
        data_format: str = default_format,
        dilations: Ints = (),
    ) -> Node:
        require_rank(x, len(data_format), "input")
        require_rank(filters, x.rank, "filter")
        geometry = _parse_geometry(strides, dilations, padding, explicit_paddings, data_format)
        sizes = b.shape_of(sizes) if op == "Conv3DBackpropInput" else b.cast_lengths(sizes)
        size_elements = sizes.get_elements("output shape")
        output_sizes = b.unpack_sizes(sizes, "output shape")
        groups = 1
        if len(output_sizes) == x.rank:
            groups = build.count_groups(size_elements[data_format.index("C")], filters.shape[-2])
            output_sizes = [size for size, letter in zip(output_sizes, data_format) if letter not in "NC"]
        weights = _build_block_diagonal_filter(b, filters) if depthwise else filters
        if len(size_elements) == x.rank and groups == 1 and not is_channels_first(data_format):
            return build.convolve_transposed(b, x, weights, output_sizes, *geometry, shape=sizes)
        return b.apply_channels_last(
            x,
            is_channels_first(data_format),
            lambda x: build.emit_grouped_transposed_convolution(b, x, weights, groups, output_sizes, *geometry),
        )


def _build_block_diagonal_filter(b: Builder, filters: Node) -> Node:
    """Return the dense filter that is equivalent to the depthwise `filters`."""
    channels, multiplier = filters.shape[2:]
    if not isinstance(channels, int) or not isinstance(multiplier, int):
        raise DiagnosticError(f"the filter's channel dimensions must be static; got {filters.type}")
    channel_mask = np.repeat(np.eye(channels, dtype=filters.dtype), multiplier, 1)
    return b.mul(b.reshape(filters, [*b.get_dims(filters)[:2], 1, -1]), b.const(channel_mask))


_register_transposed("Conv2DBackpropInput", "NHWC")
_register_transposed("Conv3DBackpropInput", "NDHWC")
_register_transposed("Conv3DBackpropInputV2", "NDHWC")
_register_transposed("DepthwiseConv2dNativeBackpropInput", "NHWC", depthwise=True)
