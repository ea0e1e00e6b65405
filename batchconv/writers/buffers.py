"""The constant buffers of a TFLite file. Equal buffers are deduplicated, and large lazy constants are streamed."""

import itertools
import threading
from collections.abc import Hashable, Sequence
from functools import partial
from typing import BinaryIO

import numpy as np

from batchconv.ir.types import I4, I32, STRING
from gpu_kernels import Device, HostArray, LazyConstant, release_pages
from gpu_kernels.tiling import iterate_tiles

_MIN_STREAMED_BYTES = 1 << 16
_SAMPLE_ELEMENTS = 8
_HASH_TILE_ELEMENTS = 1 << 20


class Buffers:
    def __init__(self) -> None:
        self.contents: list[bytes | LazyConstant] = [b""]  # TFLite reserves buffer 0
        self._small: dict[bytes, int] = {b"": 0}
        self._by_sample: dict[Hashable, int] = {}
        self._by_digest: dict[bytes, int] = {}
        self._hashed: set[int] = set()

    def add(self, value: HostArray | LazyConstant | bytes) -> int:
        if not isinstance(value, bytes):
            if value.dtype == STRING:
                value = _pack_strings(LazyConstant.from_value(value).compute())
            elif value.dtype == I4:
                value = _pack_nibbles(LazyConstant.from_value(value))
            elif isinstance(value, LazyConstant) or value.nbytes >= _MIN_STREAMED_BYTES:
                return self._add_large(LazyConstant.from_value(value))
            else:
                value = _serialize_array(value)
        if (index := self._small.setdefault(value, len(self.contents))) == len(self.contents):
            self.contents.append(value)
        return index

    def _add_large(self, chain: LazyConstant) -> int:
        """Return the buffer index of `chain`.

        Hashing reads all weights, so it runs only if sampled elements collide.
        """
        if not chain.size:
            return 0
        center = (*[slice(length // 2, length // 2 + 1) for length in chain.shape[:-1]], ...)
        row = chain.select((*center, slice(0, _SAMPLE_ELEMENTS)) if chain.shape else (...,))
        index = new_index = len(self.contents)
        if (
            first_index := self._by_sample.setdefault((chain.shape, chain.dtype, row.compute().tobytes()), new_index)
        ) != new_index:
            if (
                isinstance(first_content := self.contents[first_index], LazyConstant)
                and first_index not in self._hashed
            ):
                self._hashed.add(first_index)
                self._by_digest.setdefault(_compute_digest(first_content), first_index)
            index = (
                first_index if first_content is chain else self._by_digest.setdefault(_compute_digest(chain), new_index)
            )
        if index == new_index:
            self.contents.append(chain)
        return index

    def get_sizes(self) -> list[int]:
        return [len(content) if isinstance(content, bytes) else content.nbytes for content in self.contents]

    def write(self, file: BinaryIO, positions: Sequence[int], device: Device) -> None:
        """Write each buffer at its entry of `positions`, preceded by its length, saturated to 32 bits."""
        lock = threading.Lock()

        def write_at(position: int, size: int, offset: int, tile: HostArray) -> None:
            with lock:
                file.seek(position + offset - (0 if offset else 4))
                if not offset:
                    file.write(_encode_length(size))
                file.write(tile.reshape(-1).view(np.uint8).data)

        # Small buffers are contiguous and precede the large ones.
        small = [
            (position, data) for position, data in zip(positions, self.contents) if isinstance(data, bytes) and data
        ]
        chunks, end = [], file.tell()
        for position, data in small:
            chunks += [bytes(position - 4 - end), _encode_length(len(data)), data]
            end = position + len(data)
        file.write(b"".join(chunks))
        large = [
            (position, chain) for position, chain in zip(positions, self.contents) if isinstance(chain, LazyConstant)
        ]
        device.stream((chain, partial(write_at, position, chain.nbytes)) for position, chain in large)

    def compute_positions(self, start: int) -> list[int]:
        """Return each buffer's file position after `start`: aligned to 16 bytes, with 4 bytes before it for its
        length.
        """
        sizes, positions = self.get_sizes(), [0] * len(self.contents)
        for index in sorted(range(1, len(sizes)), key=lambda index: isinstance(self.contents[index], LazyConstant)):
            positions[index] = (start + 4 + 15) // 16 * 16
            start = positions[index] + sizes[index]
        return positions


def _serialize_array(array: HostArray) -> bytes:
    """Serialize `array` in C order. `tobytes` alone copies a transposed view element by element."""
    return np.ascontiguousarray(array).tobytes()


def _encode_length(size: int) -> bytes:
    return min(size, 2**32 - 1).to_bytes(4, "little")


def _compute_digest(chain: LazyConstant) -> bytes:
    import xxhash

    digest = xxhash.xxh3_128()
    for _, index in iterate_tiles(chain.shape, _HASH_TILE_ELEMENTS):
        digest.update(_serialize_array((tile := chain.select(index)).compute()))
        release_pages(tile.source)
    return digest.digest()


def _pack_strings(array: HostArray) -> bytes:
    strings = array.ravel().tolist()
    offsets = itertools.accumulate(map(len, strings), initial=4 * (len(strings) + 2))
    return np.array([len(strings), *offsets], I32).tobytes() + b"".join(strings)


def _pack_nibbles(chain: LazyConstant) -> bytes:
    nibbles = np.append(chain.compute().view(np.uint8), np.zeros(chain.size % 2, np.uint8)) & 0xF
    return (nibbles[::2] | nibbles[1::2] << 4).tobytes()
