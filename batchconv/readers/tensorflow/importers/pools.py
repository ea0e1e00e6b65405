"""Pools, and other ops that slide a window over an image."""

import functools
import math

import numpy as np

from batchconv.builder import Builder
from batchconv.decompositions.convolutions import Ints, Margins, apply_explicit_padding, pool
from batchconv.decompositions.sliding_windows import check_tap_count, emit_patches, slice_taps
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, Node
from batchconv.ir.dims import is_static
from batchconv.ir.types import F32, FLOATS, I64
from batchconv.ops.blocks import SpaceToDepth
from batchconv.ops.common import require_rank
from batchconv.ops.convolution import AveragePool2D, MaxPool2D, Pool2D
from batchconv.ops.elementwise import FLOOR_DIV, FLOOR_MOD, LESS
from batchconv.ops.reduce import REDUCE_MAX, REDUCE_MIN
from batchconv.ops.windows import Padding, Window, create_windows
from batchconv.readers.tensorflow.importers.layout import (
    get_spatial_values,
    is_channels_first,
    parse_padding,
    parse_padding_mode,
)
from batchconv.readers.tensorflow.registry import importer

_NO_INDEX = 2**31 - 1


def _get_min_value(dtype: DType) -> float:
    return -math.inf if dtype in FLOATS else np.iinfo(dtype).min


def _emit_pool(
    b: Builder, kind: type[Pool2D], x: Node, size: Ints, strides: Ints, padding: Margins, layout: str
) -> Node:
    require_rank(x, len(layout), "input")
    geometry = get_spatial_values(size, layout, "window"), get_spatial_values(strides, layout, "strides")

    def compute_pool(x: Node) -> Node:
        if x.dtype not in FLOATS and x.dtype.itemsize > 2 and x.rank == 4:  # float32 would round them
            x, mode = apply_explicit_padding(b, x, padding, _get_min_value(x.dtype))
            for axis, window in enumerate(create_windows(*geometry, (1, 1), mode), 1):
                x = functools.reduce(b.maximum, slice_taps(b, x, axis, window, _get_min_value(x.dtype)))
            return x
        y, mode = apply_explicit_padding(b, x if x.dtype in FLOATS else b.cast(x, F32), padding, -math.inf)
        return b.cast(pool(b, kind, y, *geometry, mode), x.dtype)

    return b.apply_channels_last(x, is_channels_first(layout), compute_pool)


@importer("MaxPool")
def max_pool(
    b: Builder,
    x: Node,
    *,
    ksize: Ints,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    data_format: str = "NHWC",
) -> Node:
    if data_format == "NHWC" and ksize == strides and ksize[:-1] == (1, 1, 1) and ksize[3] > 1:  # across channels
        *outer, channels = b.get_dims(x)
        groups = b.binary(FLOOR_DIV, b.to_scalar(channels), ksize[3])
        return b.reduce(REDUCE_MAX, b.reshape(x, [*outer, groups, ksize[3]]), [4])
    return _emit_pool(
        b, MaxPool2D, x, ksize, strides, parse_padding(padding, explicit_paddings, data_format), data_format
    )


@importer("MaxPoolV2")
def max_pool_v2(b: Builder, x: Node, ksize: Node, strides: Node, *, padding: str, data_format: str = "NHWC") -> Node:
    window, steps = ksize.require_ints("window"), strides.require_ints("strides")
    return max_pool(b, x, ksize=window, strides=steps, padding=padding, data_format=data_format)


@importer("AvgPool")
def average_pool(b: Builder, x: Node, *, ksize: Ints, strides: Ints, padding: str, data_format: str = "NHWC") -> Node:
    return _emit_pool(b, AveragePool2D, x, ksize, strides, parse_padding_mode(padding), data_format)


def _register_3d(name: str, kind: type[Pool2D]) -> None:
    @importer(name)
    def pool_3d(b: Builder, x: Node, *, ksize: Ints, strides: Ints, padding: str, data_format: str = "NDHWC") -> Node:
        return _emit_pool(b, kind, x, ksize, strides, parse_padding_mode(padding), data_format)


_register_3d("MaxPool3D", MaxPool2D)
_register_3d("AvgPool3D", AveragePool2D)


def _parse_windows(x: Node, sizes: Ints, strides: Ints, rates: Ints, padding: str) -> tuple[Window, ...]:
    layout = "NDHWC" if len(strides) == 5 else "NHWC"
    require_rank(x, len(layout), "input")
    sizes, strides, rates = (
        get_spatial_values(values, layout, role)
        for values, role in ((sizes, "window"), (strides, "strides"), (rates, "rates"))
    )
    return create_windows(sizes, strides, rates, parse_padding_mode(padding))


def _align_windows_to_center(b: Builder, x: Node, axis: int, window: Window) -> Node:
    """Center SAME windows as ExtractVolumePatches does: skip half of the unread elements at the start of `axis`."""
    if window.padding is Padding.VALID or window.stride - window.size < 2:
        return x
    unread = b.sub(b.binary(FLOOR_MOD, b.sub(b.to_scalar(b.get_dim(x, axis)), 1), window.stride), window.size - 1)
    return b.narrow(x, axis, b.binary(FLOOR_DIV, b.maximum(unread, 0), 2))


@importer("ExtractImagePatches", "ExtractVolumePatches")
def extract_patches(b: Builder, x: Node, *, ksizes: Ints, strides: Ints, padding: str, rates: Ints = ()) -> Node:
    windows = _parse_windows(x, ksizes, strides, rates or (1,) * len(strides), padding)
    if x.rank == 5:
        for axis, window in enumerate(windows, 1):
            x = _align_windows_to_center(b, x, axis, window)
    first = windows[0]
    tiles = windows == (first, first) and 1 < first.size == first.extent == first.stride
    if tiles and is_static(lengths := x.shape[1:3]) and not any(length % first.size for length in lengths):
        return b.emit(SpaceToDepth(first.size), x)
    return emit_patches(b, x, windows)


@importer("Dilation2D")
def dilation_2d(b: Builder, x: Node, filters: Node, *, strides: Ints, rates: Ints, padding: str) -> Node:
    require_rank(filters, 3, "filter")
    if not is_static(size := filters.shape[:2]):
        raise DiagnosticError(f"the filter's height and width must be static; got {filters.type}")
    check_tap_count(math.prod(size))
    rows, columns = _parse_windows(x, (1, *size, 1), strides, rates, padding)
    # Integers have no value that remains the minimum after an addition, so their padding is masked.
    inside = b.full([1, *b.get_dims(x)[1:3], 1], 1, F32)
    min_value = float(np.finfo(F32).min) if x.dtype == F32 else _get_min_value(x.dtype)
    sums = []
    for i, (row, row_inside) in enumerate(zip(slice_taps(b, x, 1, rows, min_value), slice_taps(b, inside, 1, rows, 0))):
        for j, (tap, used) in enumerate(
            zip(slice_taps(b, row, 2, columns, min_value), slice_taps(b, row_inside, 2, columns, 0))
        ):
            total = b.add(tap, b.index(b.index(filters, 0, i), 0, j))
            sums.append(total if x.dtype in FLOATS else b.select(b.binary(LESS, used, 1), min_value, total))
    return functools.reduce(b.maximum, sums)


@importer("MaxPoolWithArgmax", outputs=("output", "argmax"))
def max_pool_with_argmax(
    b: Builder,
    x: Node,
    *,
    ksize: Ints,
    strides: Ints,
    padding: str,
    Targmax: DType = I64,
    include_batch_in_index: bool = False,
) -> list[Node]:
    """If a window's maximum occurs more than once, return the lowest index."""
    windows = _parse_windows(x, ksize, strides, (1, 1, 1, 1), padding)
    maxima = max_pool(b, x, ksize=ksize, strides=strides, padding=padding)
    batch, height, width, channels = b.get_dims(x)
    area = b.multiply_sizes([height, width])
    values = b.reshape(emit_patches(b, x, windows), [*b.get_dims(maxima)[:3], math.prod(ksize), channels])
    pixels = b.expand_dims(emit_patches(b, b.reshape(b.arange(area), [1, height, width, 1]), windows, _NO_INDEX), -1)
    below_maximum = b.emit(LESS, values, b.expand_dims(maxima, 3))
    pixel = b.cast(b.reduce(REDUCE_MIN, b.select(below_maximum, _NO_INDEX, pixels), [3]), Targmax)
    if include_batch_in_index:
        pixel = b.add(
            pixel, b.expand_dims(b.mul(b.cast(b.arange(batch), Targmax), b.cast(b.to_scalar(area), Targmax)), 1, 2, 3)
        )
    return [maxima, b.add(b.mul(pixel, b.cast(b.to_scalar(channels), Targmax)), b.cast(b.arange(channels), Targmax))]
