"""Sliding windows as strided slices, for the ops and dtypes that have no kernel. Tensors are channels-last."""

from batchconv.builder.array_builder import Builder
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ops.elementwise import FLOOR_DIV, FLOOR_MOD
from batchconv.ops.windows import Padding, Window

_MAX_TAPS = 4096


def check_tap_count(count: int) -> None:
    """Limit the tap `count`, because each tap becomes separate operators."""
    if count > _MAX_TAPS:
        raise DiagnosticError(f"the window has {count} positions, and the limit is {_MAX_TAPS}")


def _pad_axis(b: Builder, x: Node, axis: int, window: Window, fill: float) -> Node:
    length = b.get_dim(x, axis)
    if window.padding is Padding.VALID:
        return x
    if isinstance(length, int) or window.stride == 1:
        margins = window.compute_padding(length if isinstance(length, int) else 1)
        return b.pad(x, [margins if a == axis else (0, 0) for a in range(x.rank)], fill) if any(margins) else x
    total = b.maximum(b.sub(window.extent - 1, b.binary(FLOOR_MOD, b.sub(length, 1), window.stride)), 0)
    before = b.binary(FLOOR_DIV, total, 2)
    return b.pad(x, [(before, b.sub(total, before)) if a == axis else (0, 0) for a in range(x.rank)], fill)


def slice_taps(b: Builder, x: Node, axis: int, window: Window, fill: float) -> list[Node]:
    """Return, for each offset within `window`, the elements of `x` at that offset along `axis`."""
    window.count(x.shape[axis])  # rejects a window that exceeds the axis
    check_tap_count(window.size)
    x = _pad_axis(b, x, axis, window, fill)
    starts = range(0, window.extent, window.dilation)
    return [b.narrow(x, axis, start, start + 1 - window.extent or None, window.stride) for start in starts]


def emit_patches(b: Builder, x: Node, windows: tuple[Window, ...], fill: float = 0) -> Node:
    """Return the patches of `x`. The last axis holds the window offsets, in C order, and the channels."""
    for axis, window in reversed(list(enumerate(windows, 1))):
        x = b.concat(slice_taps(b, x, axis, window, fill), -1)
    return x
