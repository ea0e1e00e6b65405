"""Bounds-checked access to the FlatBuffer tables of a file that may be corrupt or malicious.

The generated classes trust every offset, and let a small file reference one long vector a million times. Here each read
is checked against the end of the file, and the total of all reads against a multiple of its size.
"""

import struct
from typing import Any

import numpy as np

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType
from gpu_kernels import HostArray
from gpu_kernels.pages import MappedFile

_OFFSET, _VTABLE_OFFSET, _SLOT = struct.Struct("<I"), struct.Struct("<i"), struct.Struct("<H")
_READS_PER_BYTE = 8  # a valid file shares some vectors, which are read more than once
_MAX_SLOTS = 32


def create_corruption_error(reason: str) -> DiagnosticError:
    return DiagnosticError(
        f"the file is not a valid TFLite file: {reason}", "Check that it was copied or downloaded completely."
    )


class Bytes:
    def __init__(self, data: MappedFile) -> None:
        self.data, self.size = data, len(data)
        self._read_budget = _READS_PER_BYTE * self.size + (1 << 16)
        self._vtables: dict[int, tuple[int, ...]] = {}

    def record_read(self, count: int) -> None:
        self._read_budget -= count
        if self._read_budget < 0:
            raise create_corruption_error(f"the contents exceed the read limit for a file of {self.size} bytes")

    def require(self, position: int, size: int) -> None:
        if position < 0 or position + size > self.size:
            raise create_corruption_error(
                f"{size} bytes at offset {position} are out of bounds for a file of {self.size} bytes"
            )

    def read_number(self, layout: struct.Struct, position: int) -> Any:
        self.require(position, layout.size)
        return layout.unpack_from(self.data, position)[0]

    def resolve_offset(self, position: int) -> int:
        target: int = position + self.read_number(_OFFSET, position)
        return target

    def read_vtable(self, table: int) -> tuple[int, ...]:
        vtable = table - self.read_number(_VTABLE_OFFSET, table)
        if (slots := self._vtables.get(vtable)) is None:
            count = min(max(self.read_number(_SLOT, vtable) // 2 - 2, 0), _MAX_SLOTS)
            self.require(vtable + 4, 2 * count)
            slots = struct.unpack_from(f"<{count}H", self.data, vtable + 4) + (0,) * (_MAX_SLOTS - count)
            self._vtables[vtable] = slots
        return slots


class Table:
    """A FlatBuffer table. Fields are addressed by slot, their index in the schema."""

    __slots__ = ("_slots", "bytes", "position")

    def __init__(self, bytes: Bytes, position: int) -> None:
        bytes.record_read(16)
        self.bytes, self.position, self._slots = bytes, position, bytes.read_vtable(position)

    def has(self, slot: int) -> bool:
        return self._slots[slot] != 0

    def read_number(self, slot: int, layout: struct.Struct, default: int = 0) -> int:
        return self.bytes.read_number(layout, self.position + self._slots[slot]) if self._slots[slot] else default

    def read_table(self, slot: int) -> "Table | None":
        return (
            Table(self.bytes, self.bytes.resolve_offset(self.position + self._slots[slot]))
            if self._slots[slot]
            else None
        )

    def locate_vector(self, slot: int, itemsize: int = 1) -> tuple[int, int]:
        """Return the byte offset and element count of the vector in `slot`."""
        if not self._slots[slot]:
            return 0, 0
        start = self.bytes.resolve_offset(self.position + self._slots[slot])
        count = self.bytes.read_number(_OFFSET, start)
        self.bytes.require(start + 4, count * itemsize)
        return start + 4, count

    def read_array(self, slot: int, dtype: DType) -> HostArray:
        start, count = self.locate_vector(slot, dtype.itemsize)
        self.bytes.record_read(count)
        return np.ndarray((count,), dtype, self.bytes.data, start)

    def read_ints(self, slot: int) -> tuple[int, ...]:
        start, count = self.locate_vector(slot, 4)
        self.bytes.record_read(count)
        return struct.unpack_from(f"<{count}i", self.bytes.data, start)

    def read_bytes(self, slot: int) -> bytes:
        start, count = self.locate_vector(slot)
        self.bytes.record_read(count)
        return self.bytes.data[start : start + count]

    def read_string(self, slot: int) -> str:
        return self.read_bytes(slot).decode(errors="replace")

    def read_tables(self, slot: int) -> list["Table"]:
        start, count = self.locate_vector(slot, 4)
        return [Table(self.bytes, self.bytes.resolve_offset(start + 4 * index)) for index in range(count)]
