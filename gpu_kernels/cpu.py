"""CPU implementations of the CUDA kernels. Each call processes one tile; `Device` distributes tiles over threads."""

import math
import threading

import numpy as np
from numpy.lib.array_utils import byte_bounds

from gpu_kernels.lazy_constant import LazyConstant
from gpu_kernels.pages import release_pages
from gpu_kernels.table import REDUCTIONS, HostArray
from gpu_kernels.tiling import Index, get_memory_order, iterate_tiles

_CACHE_ELEMENTS = 1 << 16
_CALL_ELEMENTS = 1 << 17  # per thread
_TILE_ELEMENTS = 1 << 20  # independent of the thread count, so that sums are reproducible
_TRANSPOSED_ROWS = 144  # whole cache lines; not a power of two, whose strides would map to few cache sets
_RESIDENT_BYTES = 1 << 24
_MAX_PASSES = 24
_MAX_TRANSPOSING_THREADS = 4  # transposing makes many short calls, so more threads only contend for the GIL


class NumPyBackend:
    name = "numpy"

    def __init__(self, threads: int) -> None:
        # Each NumPy call ends by reacquiring the GIL. More threads need longer calls to amortize the contention.
        self._call_elements = min(_CALL_ELEMENTS * threads, _TILE_ELEMENTS)
        self._band_elements = _CALL_ELEMENTS * min(threads, _MAX_TRANSPOSING_THREADS)
        self._transpose_semaphore = threading.Semaphore(_MAX_TRANSPOSING_THREADS)

    def choose_tile_size(self, constant: LazyConstant) -> int:
        """Return the tile size for `constant`, in elements.

        Each tile of a transposed source reads all pages of the source, so such tiles are larger and fewer.
        """
        if constant.source.flags.c_contiguous:
            return _TILE_ELEMENTS
        band_elements = math.prod(constant.shape[get_memory_order(constant.source)[-1] + 1 :]) * _TRANSPOSED_ROWS
        min_elements = max(_TILE_ELEMENTS, constant.size // _MAX_PASSES)
        return min(band_elements * math.ceil(min_elements / band_elements), max(min_elements, 4 * _TILE_ELEMENTS))

    def evaluate(self, tile: LazyConstant, out: HostArray | None = None) -> HostArray:
        out = np.empty(tile.shape, tile.dtype) if out is None else out
        if tile.size <= _CACHE_ELEMENTS:
            out[...] = tile.compute()
            return out
        if tile.source.flags.c_contiguous:
            self._fill_tile(tile, out)
        else:
            with self._transpose_semaphore:
                self._fill_in_source_order(tile, out)
        return out

    def _fill_in_source_order(self, tile: LazyConstant, out: HostArray) -> None:
        order = get_memory_order(tile.source)
        tile, out = tile.rearrange_elements(lambda array: array.transpose(order)), out.transpose(order)
        # If the tile spans more than `_RESIDENT_BYTES`, release the source pages after each segment.
        start_address, end_address = byte_bounds(tile.source)
        if (segment_count := math.ceil((end_address - start_address) / _RESIDENT_BYTES)) == 1:
            self._fill_tile(tile, out)
            return
        for _, segment in iterate_tiles(tile.shape, math.ceil(tile.size / segment_count)):
            self._fill_tile(tile.select(segment), out[segment])
            release_pages(tile.source[segment])

    def _fill_tile(self, tile: LazyConstant, out: HostArray) -> None:
        if out.flags.c_contiguous:
            for _, index in iterate_tiles(tile.shape, self._call_elements):
                tile.select(index).compute(out[index])
            return
        # Transposing a narrow, compact copy in the cache is faster than gathering from distant rows.
        for start in range(0, tile.shape[-1], _TRANSPOSED_ROWS):
            columns: Index = (..., slice(start, start + _TRANSPOSED_ROWS))
            band, target = tile.select(columns), out[columns]
            for _, index in iterate_tiles(band.shape, self._band_elements):
                target[index] = np.ascontiguousarray(band.select(index).compute())

    def reduce(self, name: str, tile: LazyConstant, axes: tuple[int, ...]) -> HostArray:
        reduction = REDUCTIONS[name]
        values = reduction.prepare(tile.compute())
        # Minimum and maximum are exact in any dtype, and faster without the conversion to float64.
        dtype = None if reduction.combine.identity is None else np.float64
        return np.asarray(reduction.combine.reduce(values, axes, dtype, keepdims=True), np.float64)
