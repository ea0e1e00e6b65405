"""Convolutions and pools over one, two or three axes. Tensors are channels-last, and filters are TensorFlow's."""

import math
from collections.abc import Sequence

from batchconv.builder.array_builder import Builder, Size
from batchconv.decompositions.sliding_windows import emit_patches
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Dim, Node
from batchconv.ops.common import require_rank
from batchconv.ops.convolution import Conv2D, Conv3D, DepthwiseConv2D, Pool2D
from batchconv.ops.linear import BatchMatMul
from batchconv.ops.transposed import Conv3DTranspose, TransposeConv
from batchconv.ops.windows import Padding, Window, create_windows

type Ints = tuple[int, ...]
type Margins = Padding | Sequence[tuple[int, int]]  # a mode, or the amounts around each spatial axis


def scale_size(b: Builder, size: Size, factor: int, offset: int = 0) -> Size:
    """`size * factor + offset`."""
    if isinstance(size, int):
        return size * factor + offset
    size = size if factor == 1 else b.mul(size, factor)
    return b.add(size, offset) if offset else size


def apply_explicit_padding(b: Builder, x: Node, padding: Margins, fill: float = 0) -> tuple[Node, Padding]:
    """Return the input and padding mode for a builtin, which does not support explicit `padding`."""
    if isinstance(padding, Padding):
        return x, padding
    return b.pad(x, [(0, 0), *padding, (0, 0)], fill), Padding.VALID


def _check_ranks(x: Node, filters: Node, strides: Ints, dilations: Ints) -> None:
    if not 1 <= len(strides) == len(dilations) <= 3:
        raise DiagnosticError(
            f"expected one, two or three spatial axes; got strides {list(strides)} and dilations {list(dilations)}"
        )
    require_rank(x, len(strides) + 2, "input")
    require_rank(filters, x.rank, "filter")


def _split_groups(b: Builder, x: Node, axis: int, count: int) -> list[Node]:
    if not isinstance(length := x.shape[axis], int) or length % count:
        raise DiagnosticError(f"{length} channels do not divide into {count} groups")
    return [b.narrow(x, axis, group * length // count, (group + 1) * length // count) for group in range(count)]


def count_groups(channels: Dim | None, per_group: Dim) -> int:
    if isinstance(channels, int) and isinstance(per_group, int) and 0 < per_group < channels:
        return channels // per_group
    return 1


def convolve(b: Builder, x: Node, filters: Node, strides: Ints, dilations: Ints, padding: Margins) -> Node:
    """`filters` are [*window, in, out]. An input with a multiple of `in` channels makes the convolution grouped."""
    _check_ranks(x, filters, strides, dilations)
    x, mode = apply_explicit_padding(b, x, padding)
    if x.rank == 3:
        flat = convolve(b, b.expand_dims(x, 1), b.expand_dims(filters, 0), (1, *strides), (1, *dilations), mode)
        return b.squeeze(flat, 1)
    groups = count_groups(x.shape[-1], filters.shape[-2])
    if x.dtype.kind in "iu" and groups == 1:  # no kernel takes integers, and float32 would round them
        columns = emit_patches(b, x, create_windows(filters.shape, strides, dilations, mode))
        return b.emit(BatchMatMul(), columns, b.reshape(filters, [-1, b.get_dim(filters, -1)]))
    if x.rank == 5:
        pairs = (
            zip(_split_groups(b, x, -1, groups), _split_groups(b, filters, -1, groups))
            if groups > 1
            else [(x, filters)]
        )
        return b.concat(
            [b.emit(Conv3D(strides, dilations, mode), x, w, b.create_zero_bias(w, 4)) for x, w in pairs], -1
        )
    if groups > 1 and filters.shape[2] == 1:
        return convolve_depthwise(
            b, x, b.reshape(filters, [*b.get_dims(filters)[:2], groups, -1]), strides, dilations, mode
        )
    weights = b.transpose(filters, (3, 0, 1, 2))
    return b.emit(Conv2D(strides, dilations, mode), x, weights, b.create_zero_bias(weights, 0))


def convolve_depthwise(b: Builder, x: Node, filters: Node, strides: Ints, dilations: Ints, padding: Margins) -> Node:
    """`filters` are [*window, in, multiplier], over one or two axes."""
    _check_ranks(x, filters, strides, dilations)
    x, mode = apply_explicit_padding(b, x, padding)
    if x.rank == 3:
        x, filters = b.expand_dims(x, 1), b.expand_dims(filters, 0)
        return b.squeeze(convolve_depthwise(b, x, filters, (1, *strides), (1, *dilations), mode), 1)
    if not isinstance(multiplier := filters.shape[3], int):
        raise DiagnosticError(f"the depth multiplier must be known; got filter {filters.type}")
    weights = b.reshape(filters, [1, *b.get_dims(filters)[:2], -1])
    return b.emit(DepthwiseConv2D(strides, dilations, mode, multiplier), x, weights, b.create_zero_bias(weights, 3))


def compute_transposed_length(b: Builder, length: Size, window: Window) -> Size:
    """The length that Keras gives a transposed convolution's result when there is no output padding."""
    overhang = max(window.extent - window.stride, 0) if window.padding is Padding.VALID else 0
    return scale_size(b, length, window.stride, overhang)


def convolve_transposed(
    b: Builder,
    x: Node,
    filters: Node,
    lengths: Sequence[Size],
    strides: Ints,
    dilations: Ints,
    padding: Margins,
    shape: Node | None = None,
) -> Node:
    """`filters` are [*window, out, in], and `lengths` are those of the result's spatial axes.

    Passing the result's full `shape` avoids the ops that would reconstruct it.
    """
    _check_ranks(x, filters, strides, dilations)
    if not isinstance(padding, Padding):
        padded_lengths = [scale_size(b, length, 1, sum(margin)) for length, margin in zip(lengths, padding)]
        y = convolve_transposed(b, x, filters, padded_lengths, strides, dilations, Padding.VALID)
        return b.slice(y, [0, *(before for before, _ in padding), 0], [-1, *lengths, -1])
    if x.rank == 3:
        x, filters = b.expand_dims(x, 1), b.expand_dims(filters, 0)
        return b.squeeze(convolve_transposed(b, x, filters, [1, *lengths], (1, *strides), (1, *dilations), padding), 1)
    shape = shape or b.to_vector([b.get_dim(x, 0), *lengths, b.get_dim(filters, -2)])
    bias = b.create_zero_bias(filters, -2)
    if x.rank == 5:
        return b.emit(Conv3DTranspose(strides, dilations, padding), shape, filters, x, bias)
    for axis, window in enumerate(create_windows(filters.shape, strides, dilations, padding)):
        filters = _insert_dilation_zeros(b, filters, axis, window)
    return b.emit(TransposeConv(strides, padding), shape, b.transpose(filters, (2, 0, 1, 3)), x, bias)


def emit_grouped_transposed_convolution(
    b: Builder,
    x: Node,
    filters: Node,
    groups: int,
    lengths: Sequence[Size],
    strides: Ints,
    dilations: Ints,
    padding: Margins,
) -> Node:
    """`filters` are [*window, out // groups, in]."""
    pairs = (
        zip(_split_groups(b, x, -1, groups), _split_groups(b, filters, -1, groups)) if groups > 1 else [(x, filters)]
    )
    return b.concat([convolve_transposed(b, x, w, lengths, strides, dilations, padding) for x, w in pairs], -1)


def _insert_dilation_zeros(b: Builder, filters: Node, axis: int, window: Window) -> Node:
    """Insert zeros between the taps of `filters` along `axis`, for a builtin without dilation."""
    if window.extent == window.size:
        return filters
    with_zero = b.pad(filters, [(0, int(a == axis)) for a in range(filters.rank)])
    sources = [
        window.size if offset % window.dilation else offset // window.dilation for offset in range(window.extent)
    ]
    return b.gather(with_zero, sources, axis)


def pool(b: Builder, op_class: type[Pool2D], x: Node, size: Ints, strides: Ints, padding: Padding) -> Node:
    """Pools every axis between the first and the last. A maximum or a mean over a box can be taken axis by axis."""
    require_rank(x, len(size) + 2, "input")
    if x.rank == 3:
        return b.squeeze(pool(b, op_class, b.expand_dims(x, 1), (1, *size), (1, *strides), padding), 1)
    if math.prod(size + strides) == 1:
        return x
    if x.rank == 4:
        return b.emit(op_class(size, strides, padding), x)
    batch, depth, *rest = b.get_dims(x)
    slices = b.reshape(x, [b.multiply_sizes([batch, depth]), *rest])
    pooled = pool(b, op_class, slices, size[1:], strides[1:], padding)
    _, *spatial, channels = b.get_dims(pooled)
    columns = b.reshape(pooled, [batch, depth, b.multiply_sizes(spatial), channels])
    pooled = pool(b, op_class, columns, (size[0], 1), (strides[0], 1), padding)
    return b.reshape(pooled, [batch, b.get_dim(pooled, 1), *spatial, channels])
