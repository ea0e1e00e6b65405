"""Read-only file mappings whose pages can be released, so that resident memory does not grow with the model."""

import mmap
import os
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from gpu_kernels.table import HostArray


class MappedFile(mmap.mmap):
    """A mapping of a whole, non-empty file. Released pages are read from the file again on the next access."""

    address: int

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "MappedFile":
        with open(path, "rb") as file:
            mapping = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapping.address = np.frombuffer(mapping, np.uint8).ctypes.data
        return mapping

    def get_array_view(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
        return np.ndarray(shape, dtype, self, offset)

    def release(self, start: int, stop: int) -> None:
        if hasattr(mmap, "MADV_DONTNEED") and stop > start:
            start -= start % mmap.PAGESIZE
            self.madvise(mmap.MADV_DONTNEED, start, stop - start)


def release_pages(array: HostArray) -> None:
    """Release the pages that `array` spans, if it is a view of a `MappedFile`."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, MappedFile):
        start_address, end_address = byte_bounds(array)
        owner.release(start_address - owner.address, end_address - owner.address)
