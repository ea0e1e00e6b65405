"""The FlatBuffer of MediaPipe's metadata_schema.fbs. The keys of tables are slots, and comments give their names."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import flatbuffers

from batchconv.diagnostics import DiagnosticError
from batchconv.options.application import Normalization
from batchconv.writers import flatbuffer_packing

LABELS_FILE_NAME = "labels.txt"
# The tensor names that the task libraries look up, in the order of TFLite_Detection_PostProcess.
DETECTOR_OUTPUTS = ("location", "category", "score", "number of detections")

_LABEL_FILE_TYPES = {"axis": 2, "value": 3}  # TENSOR_AXIS_LABELS, TENSOR_VALUE_LABELS
_COLOR_SPACES = {"rgb": 1, "grayscale": 2, "mask": 2}
_FEATURE_PROPERTIES, _IMAGE_PROPERTIES, _BOUNDING_BOX_PROPERTIES = 1, 2, 3
_NORMALIZATION_OPTIONS = 1
_ALIGNMENT = 16

Fields = dict[int, int]  # offsets by slot


class TensorDescription(NamedTuple):
    name: str
    content: str = ""  # "features", or one of `_COLOR_SPACES` or `DETECTOR_OUTPUTS`
    normalization: Normalization | None = None
    label_type: str = ""  # one of `_LABEL_FILE_TYPES`
    is_detection: bool = False


def serialize_metadata(
    inputs: Sequence[TensorDescription], outputs: Sequence[TensorDescription], existing: bytes | None
) -> bytes:
    """Return a ModelMetadata buffer. It keeps each field of `existing` that the descriptions do not replace."""
    return _Serializer(existing).serialize(inputs, outputs)


def has_normalization(metadata: bytes | None, input_index: int) -> bool:
    reader = _Reader(metadata)
    tensors = reader.read_vector(reader.read_subgraph().get(2))  # input_tensor_metadata
    units = reader.read_vector(reader.read_fields(tensors[input_index]).get(4)) if input_index < len(tensors) else []
    return any(reader.read_byte_field(unit, 0) == _NORMALIZATION_OPTIONS for unit in units)


class _Reader:
    """Addresses a buffer as the builder does, by distance from its end, so that new tables can refer to old ones."""

    def __init__(self, metadata: bytes | None) -> None:
        self.data = (metadata or b"") + bytes(-len(metadata or b"") % _ALIGNMENT)

    def _unpack(self, code: str, offset: int) -> int:
        if not struct.calcsize(code) <= offset <= len(self.data):
            raise DiagnosticError("the TFLITE_METADATA of the source is corrupt")
        return int(struct.unpack_from(f"<{code}", self.data, len(self.data) - offset)[0])

    def _dereference(self, offset: int) -> int:
        return offset - self._unpack("I", offset)

    def _locate_fields(self, table: int) -> Fields:
        vtable = table + self._unpack("i", table)
        positions = [self._unpack("H", vtable - position) for position in range(4, self._unpack("H", vtable), 2)]
        return {slot: table - position for slot, position in enumerate(positions) if position}

    def read_fields(self, table: int | None) -> Fields:
        """Read a table that has no scalar fields."""
        fields = {slot: self._dereference(x) for slot, x in self._locate_fields(table).items()} if table else {}
        for offset in fields.values():
            self._unpack("I", offset)  # validates the offset
        return fields

    def read_byte_field(self, table: int, slot: int) -> int:
        return self._unpack("B", offset) if (offset := self._locate_fields(table).get(slot)) else 0

    def read_vector(self, vector: int | None) -> list[int]:
        return [self._dereference(vector - 4 - 4 * i) for i in range(self._unpack("I", vector))] if vector else []

    def read_root(self) -> Fields:
        return self.read_fields(self._dereference(len(self.data))) if self.data else {}

    def read_subgraph(self) -> Fields:
        return self.read_fields(next(iter(self.read_vector(self.read_root().get(3))), None))  # subgraph_metadata


class _Serializer:
    def __init__(self, existing: bytes | None) -> None:
        self._existing, self._builder = _Reader(existing), flatbuffers.Builder(1024)
        self._builder.Prep(_ALIGNMENT, 0)
        flatbuffer_packing.prepend_bytes(self._builder, self._existing.data)

    def serialize(self, inputs: Sequence[TensorDescription], outputs: Sequence[TensorDescription]) -> bytes:
        subgraph = self._existing.read_subgraph()
        for slot, descriptions in ((2, inputs), (3, outputs)):  # input_tensor_metadata, output_tensor_metadata
            tables: Sequence[int | None] = self._existing.read_vector(subgraph.get(slot))
            if len(tables) != len(descriptions):
                tables = [None] * len(descriptions)
            subgraph[slot] = self._pack_vector(list(map(self._pack_tensor, descriptions, tables)))
        root = self._existing.read_root() | {3: self._pack_vector([self._pack_table({}, subgraph)])}
        root.setdefault(7, self._pack_string("1.0.0"))  # min_parser_version
        self._builder.Finish(self._pack_table({}, root), b"M001")
        return bytes(self._builder.Output())

    def _pack_tensor(self, description: TensorDescription, existing_table: int | None) -> int:
        fields = self._existing.read_fields(existing_table)
        if 0 not in fields or description.is_detection:
            fields[0] = self._pack_string(description.name)  # name
        if description.content and 3 not in fields:
            fields[3] = self._pack_content(description.content)  # content
        if description.normalization:  # process_units
            mean, std = (self._pack_numbers("f", values) for values in description.normalization)
            unit = self._pack_table({0: _NORMALIZATION_OPTIONS}, {1: self._pack_table({}, {0: mean, 1: std})})
            fields[4] = self._replace_elements(fields.get(4), 0, _NORMALIZATION_OPTIONS, unit)
        if description.label_type:  # associated_files
            file_type = _LABEL_FILE_TYPES[description.label_type]
            file = self._pack_table({2: file_type}, {0: self._pack_string(LABELS_FILE_NAME)})
            fields[6] = self._replace_elements(fields.get(6), 2, file_type, file)
        return self._pack_table({}, fields)

    def _replace_elements(self, vector: int | None, type_slot: int, type_code: int, replacement: int) -> int:
        """Write `replacement`, followed by the tables of the existing `vector` that have another type."""
        tables = self._existing.read_vector(vector)
        others = [table for table in tables if self._existing.read_byte_field(table, type_slot) != type_code]
        return self._pack_vector([replacement, *others])

    def _pack_content(self, content: str) -> int:
        if content in _COLOR_SPACES:
            kind, properties = _IMAGE_PROPERTIES, self._pack_table({0: _COLOR_SPACES[content]}, {})
        elif content == "location":  # BOUNDARIES, in the order top, left, bottom, right
            index = self._pack_numbers("I", [1, 0, 3, 2])
            kind, properties = _BOUNDING_BOX_PROPERTIES, self._pack_table({1: 1}, {0: index})
        else:
            kind, properties = _FEATURE_PROPERTIES, self._pack_table({}, {})
        fields = {1: properties}
        if content == "mask" or content in DETECTOR_OUTPUTS[:3]:  # range: the axes of one object
            fields[2] = self._pack_table({0: 1 if content == "mask" else 2, 1: 2}, {})
        return self._pack_table({0: kind}, fields)

    def _pack_table(self, numbers: Fields, offsets: Fields) -> int:
        return flatbuffer_packing.pack_table(self._builder, numbers, offsets)

    def _pack_vector(self, offsets: Sequence[int]) -> int:
        return flatbuffer_packing.pack_offset_vector(self._builder, offsets)

    def _pack_numbers(self, code: str, values: Sequence[float]) -> int:
        data = struct.pack(f"<I{len(values)}{code}", len(values), *values)
        return flatbuffer_packing.prepend_bytes(self._builder, data)

    def _pack_string(self, text: str) -> int:
        return flatbuffer_packing.pack_strings(self._builder, [text.encode(errors="replace")])[0]
