"""Reads HDF5 arrays as views of the mapped file, and rejects references to other files."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np

from batchconv.diagnostics import DiagnosticError
from gpu_kernels import HostArray, MappedFile

_ALWAYS_ALLOWED_BYTES = 1 << 26
_MAX_EXPANSION_RATIO = 100
_EXTERNAL_REFERENCE_HINT = "Keras never writes such references, and batchconv reads nothing outside the model file."


def check_expansion(description: str, stored_bytes: int, expanded_bytes: int) -> None:
    if expanded_bytes > max(_ALWAYS_ALLOWED_BYTES, _MAX_EXPANSION_RATIO * stored_bytes):
        raise DiagnosticError(
            f"{description} would expand from {stored_bytes:,} to {expanded_bytes:,} bytes, more than the limit of "
            f"{_MAX_EXPANSION_RATIO} times the stored size"
        )


@contextmanager
def _translate_hdf5_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError) as error:
        raise DiagnosticError(f"the HDF5 data is corrupt or truncated ({error})") from error


class _BufferReader(io.RawIOBase):
    """A file object over a memoryview, so that h5py reads an archive member without a copy."""

    def __init__(self, view: memoryview) -> None:
        self._view, self._position = view, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._view))[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, target: Any) -> int:
        data = self._view[self._position : self._position + len(target)]
        memoryview(target).cast("B")[: len(data)] = data
        self._position += len(data)
        return len(data)


class Hdf5:
    def __init__(self, buffer: MappedFile | bytes, start: int, size: int) -> None:
        self._buffer, self._start, self._size = buffer, start, size
        self._expanded_bytes = 0
        links: dict[bytes, int] = {}
        with _translate_hdf5_errors():
            self._file = h5py.File(_BufferReader(memoryview(buffer)[start : start + size]), "r")
            self._file.id.links.visit(lambda name, link: links.__setitem__(name, link.type), info=True)
        self.paths = {name.decode(errors="replace"): None for name in links}
        for path, kind in zip(self.paths, links.values()):
            if kind != h5py.h5l.TYPE_HARD:
                link_description = "a soft" if kind == h5py.h5l.TYPE_SOFT else "an external"
                raise DiagnosticError(f"{path!r} is {link_description} HDF5 link", _EXTERNAL_REFERENCE_HINT)

    def close(self) -> None:
        self._file.close()

    def read_string_attribute(self, path: str, name: str) -> str | None:
        with _translate_hdf5_errors():
            value = self._file[path].attrs.get(name)
            return None if value is None else _decode_string(value)

    def read_list_attribute(self, path: str, name: str) -> list[str]:
        """Return the list attribute `name` of `path`.

        Keras splits a list that exceeds HDF5's limit into numbered parts.
        """
        with _translate_hdf5_errors():
            attributes = self._file[path].attrs
            parts = [attributes[name]] if name in attributes else []
            while f"{name}{len(parts)}" in attributes:
                parts.append(attributes[f"{name}{len(parts)}"])
            return [_decode_string(item) for part in parts for item in part]

    def read_array(self, path: str) -> HostArray:
        with _translate_hdf5_errors():
            dataset = h5py.h5d.open(self._file.id, path.encode())
            layout = dataset.get_create_plist()
            if layout.get_external_count() or layout.get_layout() == h5py.h5d.VIRTUAL:
                raise DiagnosticError(
                    f"the array {path!r} has external storage, in another file", _EXTERNAL_REFERENCE_HINT
                )
            shape, dtype = dataset.shape, dataset.dtype
            if dtype.kind == "V" and dtype.itemsize == 2 and self.read_string_attribute(path, "dtype") == "bfloat16":
                dtype = np.dtype("bfloat16")
            elif dtype.kind not in "biuf":
                raise DiagnosticError(f"the array {path!r} has the non-numeric dtype {dtype}")
            size = math.prod(shape) * dtype.itemsize
            offset = dataset.get_offset()
            if offset is not None and dtype.isnative and dataset.get_storage_size() == size:
                if offset + size > self._size:
                    raise DiagnosticError(
                        f"the array {path!r} ends at byte {offset + size}, but the file is truncated at {self._size}"
                    )
                return np.ndarray(shape, dtype, self._buffer, self._start + offset)
            if size and not dataset.get_storage_size():
                raise DiagnosticError(f"the array {path!r} was never written")
            self._expanded_bytes += size
            check_expansion("the compressed weights", self._size, self._expanded_bytes)
            stored: HostArray = np.asarray(h5py.Dataset(dataset)[()]).view(dtype)
            return stored.astype(dtype.newbyteorder("="), copy=False)


def _decode_string(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
