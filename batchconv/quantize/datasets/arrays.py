"""Samples stacked along the first axis of arrays: in memory, in an .npy file or in an .npz file."""

import os
import shutil
import struct
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.quantize.datasets.dataset import LABEL_KEYS, Dataset, ModelInputs, report_read_errors
from batchconv.quantize.datasets.images import normalize_pixel_array
from batchconv.quantize.datasets.sequence import Label
from gpu_kernels import HostArray

_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")  # the lengths of the name and of the extra field
_CHUNK_BYTES = 1 << 20


class _StoredArray:
    """The .npy data at the position of `file`, which this object closes. Indexing reads only the selected rows."""

    def __init__(self, file: IO[bytes]) -> None:
        weakref.finalize(self, file.close)
        is_version_1 = npy_format.read_magic(file) == (1, 0)
        read_header = npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
        self.shape, is_fortran_order, dtype = read_header(file)
        if dtype.hasobject:
            raise ValueError("the array holds pickled Python objects")
        self._arguments: tuple[Any, ...] = file, dtype, "r", file.tell(), self.shape, "CF"[is_fortran_order]
        self._lock = threading.Lock()  # `memmap` seeks
        if file.tell() + dtype.itemsize * np.prod(self.shape) > os.fstat(file.fileno()).st_size:
            raise ValueError(f"the file is too short for an array of shape {list(self.shape)}")

    def __getitem__(self, index: Any) -> HostArray:
        with self._lock:
            return np.array(np.memmap(*self._arguments)[index])  # a permanent mapping would keep pages resident


Stack = HostArray | _StoredArray


def open_npy(path: str, inputs: ModelInputs) -> Dataset:
    with report_read_errors(path):
        stack = _StoredArray(open(path, "rb"))  # noqa: SIM115
    return open_stacks({inputs.get_sole_input("an .npy file")[0]: stack}, inputs)


def open_npz(path: str, inputs: ModelInputs) -> Dataset:
    with report_read_errors(path, zipfile.BadZipFile, zlib.error, RuntimeError), zipfile.ZipFile(path) as archive:
        if other_names := [name for name in archive.namelist() if not name.endswith(".npy")]:
            raise DiagnosticError(
                f"{path!r} is not an .npz file: it contains {other_names[0]!r}", "Extract it, and give the directory."
            )
        stacks = {x.filename.removesuffix(".npy"): _open_member(path, archive, x) for x in archive.infolist()}
    return open_stacks(stacks, inputs)


def _open_member(path: str, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> _StoredArray:
    file: IO[bytes]
    with archive.open(member) as stream:
        if member.compress_type == zipfile.ZIP_STORED:
            while stream.read(_CHUNK_BYTES):  # validates the checksum
                pass
            file = open(path, "rb")  # noqa: SIM115
            file.seek(member.header_offset)
            file.seek(sum(_ZIP_LOCAL_HEADER.unpack(file.read(_ZIP_LOCAL_HEADER.size))), os.SEEK_CUR)
        else:
            file = tempfile.TemporaryFile()  # noqa: SIM115
            shutil.copyfileobj(stream, file)
            file.seek(0)
    return _StoredArray(file)


def open_stacks(arrays: Mapping[str, Any], inputs: ModelInputs) -> Dataset:
    """Return the rows of `arrays`. The sample axis either precedes an input's axes or replaces its batch axis."""
    stacks = {str(name): x if isinstance(x, _StoredArray) else np.asarray(x) for name, x in arrays.items()}
    for name, stack in stacks.items():
        if not stack.shape:
            raise DiagnosticError(f"{name!r} has no sample axis")
    if len(sizes := {stack.shape[0] for stack in stacks.values()}) > 1:
        counts = ", ".join(f"{name!r} has {stack.shape[0]}" for name, stack in stacks.items())
        raise DiagnosticError(f"every input needs the same number of samples: {counts}")
    label_key = next((key for key in LABEL_KEYS if key in stacks and inputs.find_node(key) is None), None)
    labels = _decode_labels(stacks.pop(label_key)) if label_key else None
    if list(stacks) == ["arr_0"] and inputs.find_node("arr_0") is None:
        stacks = {inputs.get_sole_input("an unnamed array")[0]: stacks["arr_0"]}

    def read_entry(index: int) -> dict[str, HostArray]:
        return {name: adapt_array(stack[index, ...], inputs.find_node(name), inputs) for name, stack in stacks.items()}

    return Dataset(max(sizes, default=0), read_entry, labels=labels)


def adapt_array(array: HostArray, node: Node | None, inputs: ModelInputs) -> HostArray:
    """Return one sample with the batch axis of the input `node`. Normalize uint8 pixels for a float input."""
    if node is None:
        return array
    return normalize_pixel_array(array[None] if node.rank == array.ndim + 1 else array, node, inputs.context.options)


def _decode_labels(stack: Stack) -> list[Label] | None:
    """Return class indices or names, or None for other targets, such as masks and regression values."""
    if len(stack.shape) > 2 or 0 in stack.shape:
        return None
    values = stack[:].reshape(stack.shape[0], -1)
    if values.dtype.kind in "SU":
        return [x.decode(errors="replace") if isinstance(x, bytes) else x for x in values[:, 0].tolist()]
    if values.dtype.kind not in "biuf" or (values % 1).any():
        return None
    if values.shape[1] == 1:
        return list(map(int, values[:, 0]))
    is_one_hot = (values.sum(1) == 1).all() and (values >= 0).all()
    return list(map(int, values.argmax(1))) if is_one_hot else None
