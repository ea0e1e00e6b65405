"""Splitting arrays into tiles for a cache, a staging buffer or a thread."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from gpu_kernels.table import HostArray

Index = tuple[Any, ...]  # a slice for each leading axis, then an ellipsis, so that a scalar stays an array


def iterate_tiles(shape: tuple[int, ...], max_elements: int) -> Iterator[tuple[int, Index]]:
    """Yield the flat offset and rank-preserving index of each C-order tile of `shape` with at most `max_elements`
    elements.
    """
    if math.prod(shape) <= max_elements:
        yield 0, (...,)
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= max_elements)
    length, inner = shape[axis], math.prod(shape[axis + 1 :])
    for row, outer in enumerate(itertools.product(*map(range, shape[:axis]))):
        prefix = tuple(slice(position, position + 1) for position in outer)
        for start in range(0, length, max_elements // inner):
            yield (row * length + start) * inner, (*prefix, slice(start, start + max_elements // inner), ...)


def get_memory_order(array: HostArray) -> list[int]:
    """Return the axes of `array` by decreasing stride. Broadcast axes and axes of length 1 come first."""
    strides = [abs(stride) if length > 1 and stride else math.inf for length, stride in zip(array.shape, array.strides)]
    return sorted(range(array.ndim), key=strides.__getitem__, reverse=True)
