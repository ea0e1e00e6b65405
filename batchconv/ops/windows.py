"""The geometry that convolutions and pools share. Tensors are channels-last."""

import itertools
import math
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Cost, Dim, Shape, SymbolicDim
from batchconv.ir.dims import derive
from batchconv.ir.options_table import Elements, EnumCode
from gpu_kernels import Array, ArrayModule

_WORK_PER_TAP = 5e3  # the overhead of one NumPy call for each position in a window


class Padding(IntEnum):
    SAME = 0
    VALID = 1


PADDING_FIELD = EnumCode("padding", {padding: padding.value for padding in Padding})
STRIDES_FIELD = Elements("strideH", "strideW")
DILATIONS_FIELD = Elements("dilationHFactor", "dilationWFactor")


class Window(NamedTuple):
    """A window along one spatial axis."""

    size: int
    stride: int
    dilation: int
    padding: Padding

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def count(self, length: Dim) -> Dim:  # type: ignore[override]
        """Return the number of window positions along an axis of `length`."""
        if min(self.size, self.stride, self.dilation) < 1:
            raise DiagnosticError(
                f"window sizes, strides and dilations must be positive; got {self.size}, {self.stride} and "
                f"{self.dilation}"
            )
        if max(self.extent, self.stride, self.dilation) >= 2**31:
            raise DiagnosticError(
                f"window sizes, strides and dilations must fit 32 bits; got {self.size}, {self.stride} and "
                f"{self.dilation}"
            )
        overhang = 0 if self.padding is Padding.SAME else self.extent - 1
        if isinstance(length, SymbolicDim):
            return length if self.stride == 1 and not overhang else derive("windows", length, overhang, self.stride)
        if length - overhang <= -self.stride:
            raise DiagnosticError(f"a window of {self.extent} does not fit an axis of length {length}")
        return -((overhang - length) // self.stride)

    def compute_padding(self, length: int) -> tuple[int, int]:
        """Return the implicit padding before and after an axis of `length`."""
        total = 0
        if self.padding is Padding.SAME:
            total = max((-(-length // self.stride) - 1) * self.stride + self.extent - length, 0)
        return total // 2, total - total // 2


def create_windows(
    sizes: Shape, strides: tuple[int, ...], dilations: tuple[int, ...], padding: Padding
) -> tuple[Window, ...]:
    windows = []
    for size, stride, dilation in zip(sizes, strides, dilations):
        if isinstance(size, SymbolicDim):
            raise DiagnosticError(f"the filter size must be known; got {list(sizes)}")
        windows.append(Window(size, stride, dilation, padding))
    return tuple(windows)


def compute_windowed_shape(shape: Shape, windows: tuple[Window, ...], channels: Dim) -> Shape:
    return (shape[0], *map(Window.count, windows, shape[1:]), channels)


def _pad_input(xp: ArrayModule, x: Array, windows: tuple[Window, ...], fill: float) -> Array:
    margins = [window.compute_padding(length) for window, length in zip(windows, x.shape[1:])]
    if not any(map(any, margins)):
        return x
    padded = xp.full((len(x), *(n + sum(m) for n, m in zip(x.shape[1:], margins)), x.shape[-1]), fill, x.dtype)
    padded[(slice(None), *(slice(before, before + n) for n, (before, _) in zip(x.shape[1:], margins)))] = x
    return padded


def extract_patches(xp: ArrayModule, x: Array, windows: tuple[Window, ...]) -> Array:
    """A view of shape [batch, *positions, *window, channels]."""
    padded = _pad_input(xp, x, windows, 0)
    batch, *steps, channel = padded.strides
    shape = (*compute_windowed_shape(x.shape, windows, 0)[:-1], *(window.size for window in windows), x.shape[-1])
    position_strides = [step * window.stride for step, window in zip(steps, windows)]
    tap_strides = [step * window.dilation for step, window in zip(steps, windows)]
    return xp.lib.stride_tricks.as_strided(padded, shape, (batch, *position_strides, *tap_strides, channel))


def iterate_taps(xp: ArrayModule, x: Array, windows: tuple[Window, ...], fill: float = 0) -> Iterator[Array]:
    """Yield, for each window offset in C order, the input elements at that offset for all output positions."""
    return iterate_padded_taps(
        _pad_input(xp, x, windows, fill), windows, compute_windowed_shape(x.shape, windows, 0)[1:-1]
    )


def iterate_padded_taps(padded: Array, windows: tuple[Window, ...], counts: Shape) -> Iterator[Array]:
    """Like `iterate_taps`, for an array that is already padded."""
    per_axis = [
        [slice(tap * w.dilation, tap * w.dilation + count * w.stride, w.stride) for tap in range(w.size)]
        for w, count in zip(windows, counts)
    ]
    for index in itertools.product(*per_axis):
        yield padded[(slice(None), *index)]


def add_window_cost(cost: Cost, shape: tuple[int, ...], windows: Sequence[Window]) -> Cost:
    """Return `cost` plus that of padding an input of `shape` and iterating over the taps of `windows`."""
    padded_lengths = (length + window.extent for window, length in zip(windows, shape[1:]))
    padded_size = math.prod(padded_lengths) * math.prod(shape[:1] + shape[-1:])
    tap_count = math.prod(window.size for window in windows)
    return cost._replace(work=cost.work + tap_count * _WORK_PER_TAP, scratch_size=max(cost.scratch_size, padded_size))
