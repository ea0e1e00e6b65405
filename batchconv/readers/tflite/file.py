"""Parses a .tflite file into records and bounds-checks every index. Weights stay memory-mapped."""

import os
import struct
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from ai_edge_litert import schema_py_generated as schema

from batchconv.diagnostics import DiagnosticError
from batchconv.readers.tflite.tables import Bytes, Table, create_corruption_error
from gpu_kernels.pages import MappedFile

BYTE, INT, UINT, ULONG = (struct.Struct("<" + format_code) for format_code in "BiIQ")
DEFAULT_SIGNATURE = "serving_default"
_MAX_RANK = 32


def get_enum_names(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if not name.startswith("_")}


_BUILTINS = get_enum_names(schema.BuiltinOperator)


class Code(NamedTuple):
    name: str
    version: int
    custom: bool


class Tensor(NamedTuple):
    name: str
    type: int
    shape: tuple[int, ...]  # the initial shape at run time
    dims: tuple[int, ...]  # -1 for a dynamic dimension
    ranked: bool
    buffer: int
    is_variable: bool
    quantization: Table | None
    sparsity: Table | None


class Operator(NamedTuple):
    code: Code
    inputs: tuple[int, ...]  # -1 for an omitted operand
    outputs: tuple[int, ...]
    intermediates: tuple[int, ...]
    table: Table


class Subgraph(NamedTuple):
    tensors: list[Tensor]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    operators: list[Operator]


class Entry(NamedTuple):
    """An entry point: a signature, or subgraph 0 if no signature refers to it."""

    key: str
    subgraph: int
    inputs: dict[str, int]  # tensors by name, in the subgraph's order
    outputs: dict[str, int]
    declared: bool  # whether the file has a SignatureDef for it
    partial: bool  # whether the SignatureDef omits inputs or outputs of the subgraph


def get_checked_item[T](items: Sequence[T], index: int, description: str) -> T:
    if not 0 <= index < len(items):
        raise create_corruption_error(f"{description} index {index} is out of range for {len(items)} entries")
    return items[index]


class File:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        with open(path, "rb") as file:
            if file.read(8)[4:] != b"TFL3":
                raise DiagnosticError("the file is not a TFLite file: the identifier TFL3 is missing")
        self.bytes = Bytes(MappedFile.open(path))
        self._model = model = Table(self.bytes, self.bytes.resolve_offset(0))
        if (version := model.read_number(0, UINT)) != 3:
            raise DiagnosticError(f"the schema version is {version}, but runtimes support only version 3")
        self._codes = [_parse_operator_code(table) for table in model.read_tables(1)]
        self._buffers = model.read_tables(4)
        self.subgraphs = [self._parse_subgraph(table) for table in model.read_tables(2)]
        get_checked_item(self.subgraphs, 0, "subgraph")

    @property
    def has_offset_buffers(self) -> bool:
        return any(buffer.read_number(1, ULONG) > 1 for buffer in self._buffers)

    def locate_buffer(self, index: int) -> tuple[int, int]:
        """Return the offset and size in bytes of buffer `index`."""
        if not index:
            return 0, 0
        table = get_checked_item(self._buffers, index, "buffer")
        return self.locate_appended_data(table, 1) or table.locate_vector(0)

    def locate_appended_data(self, table: Table, slot: int) -> tuple[int, int] | None:
        """Return the offset (in `slot`) and size (in `slot + 1`) of data stored after the FlatBuffer, if any."""
        start, size = table.read_number(slot, ULONG), table.read_number(slot + 1, ULONG)
        if start <= 1:
            return None
        self.bytes.require(start, size)
        return start, size

    def copy(self, start: int, size: int) -> bytes:
        self.bytes.record_read(size)
        return self.bytes.data[start : start + size]

    @cached_property
    def metadata(self) -> dict[str, bytes]:
        return {
            table.read_string(0): self.copy(*self.locate_buffer(table.read_number(1, UINT)))
            for table in self._model.read_tables(6)
        }

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """The entry points in subgraph order, because an app that selects no signature runs subgraph 0."""
        entries = {
            table.read_string(2): self._parse_entry(table.read_string(2), table) for table in self._model.read_tables(7)
        }
        if all(entry.subgraph for entry in entries.values()):
            key = _make_unique_name(DEFAULT_SIGNATURE, entries)
            entries[key] = self._parse_entry(key, None)
        return dict(sorted(entries.items(), key=lambda pair: pair[1].subgraph))

    def _parse_entry(self, key: str, signature: Table | None) -> Entry:
        index = signature.read_number(4, UINT) if signature else 0
        subgraph, name_maps, partial = get_checked_item(self.subgraphs, index, "subgraph"), [], False
        for slot, positions in enumerate((subgraph.inputs, subgraph.outputs)):
            self.bytes.record_read(len(positions))
            keys: dict[int, list[str]] = {}
            for pair in signature.read_tables(slot) if signature else ():
                keys.setdefault(pair.read_number(1, UINT), []).append(pair.read_string(0))
            signature_names, name_map = {key: 0 for group in keys.values() for key in group}, dict[str, int]()
            for position, tensor in enumerate(positions):
                if keys.get(tensor):
                    name_map[keys[tensor].pop(0)] = tensor
                else:
                    name, partial = subgraph.tensors[tensor].name, signature is not None
                    if not name or name in name_map or name in signature_names:
                        name = _make_unique_name(
                            _make_unique_name(f"{name or ('input', 'output')[slot]}_{position}", signature_names),
                            name_map,
                        )
                    name_map[name] = tensor
            for tensor, group in keys.items():
                get_checked_item(subgraph.tensors, tensor, "tensor")
                if group and not slot:
                    raise create_corruption_error(
                        f"input {group[0]!r} of signature {key!r} is not an input of its subgraph"
                    )
                name_map |= dict.fromkeys(group, tensor)
            name_maps.append(name_map)
        return Entry(key, index, name_maps[0], name_maps[1], signature is not None, partial)

    def _parse_subgraph(self, table: Table) -> Subgraph:
        tensors = [_parse_tensor(row) for row in table.read_tables(0)]

        def read_indices(owner: Table, slot: int, min_index: int = 0) -> tuple[int, ...]:
            tensor_indices = owner.read_ints(slot)
            if tensor_indices and not min_index <= min(tensor_indices) <= max(tensor_indices) < len(tensors):
                raise create_corruption_error(
                    f"tensor indices {min(tensor_indices)} to {max(tensor_indices)} are out of range for "
                    f"{len(tensors)} tensors"
                )
            return tensor_indices

        operators = []
        for row in table.read_tables(3):
            code = get_checked_item(self._codes, row.read_number(0, UINT), "operator code")
            operators.append(Operator(code, read_indices(row, 1, -1), read_indices(row, 2), read_indices(row, 8), row))
        return Subgraph(tensors, read_indices(table, 1), read_indices(table, 2), operators)


def _make_unique_name[T](name: str, used_names: dict[str, T]) -> str:
    while name in used_names:
        name += "_"
    return name


def _parse_operator_code(table: Table) -> Code:
    number = max(table.read_number(0, BYTE), table.read_number(3, INT))
    if number not in _BUILTINS:
        raise DiagnosticError(
            f"builtin operator code {number} is unknown to the installed LiteRT", "Update ai-edge-litert."
        )
    custom = number == schema.BuiltinOperator.CUSTOM
    return Code(table.read_string(1) if custom else _BUILTINS[number], table.read_number(2, INT, 1), custom)


def _parse_tensor(table: Table) -> Tensor:
    name, shape = table.read_string(3), table.read_ints(0)
    signature = table.read_ints(7)
    if len(shape) > _MAX_RANK or min(shape, default=0) < -1:
        raise create_corruption_error(
            f"tensor {name!r} has an invalid shape of rank {len(shape)} with minimum dimension {min(shape)}"
        )
    if table.read_number(10, UINT):
        raise DiagnosticError(f"tensor {name!r} stores its data in an external file, which is not supported")
    dims = shape
    if len(signature) == len(shape):
        dims = tuple(-1 if declared == -1 else length for declared, length in zip(signature, shape))
    ranked = bool(shape or table.read_number(8, BYTE))
    type, buffer, is_variable = table.read_number(1, BYTE), table.read_number(2, UINT), bool(table.read_number(5, BYTE))
    return Tensor(name, type, shape, dims, ranked, buffer, is_variable, table.read_table(4), table.read_table(6))
