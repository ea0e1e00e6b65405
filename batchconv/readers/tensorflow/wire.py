"""Parsing protobuf files without copying their weights.

A scan of the wire format replaces the content of each large tensor, and each large function, with its extent in the
mapped file. Protobuf parses the remainder, and a function only when it is called.
"""

import re
from pathlib import Path

from google.protobuf.message import DecodeError, Message

from batchconv.diagnostics import DiagnosticError
from batchconv.readers.tensorflow import messages_pb2 as pb
from gpu_kernels import MappedFile

_MIN_SCANNED_BYTES = 1 << 15  # below this size, copying a field is faster than scanning it
_MIN_SCANNED_FUNCTION_BYTES = 1 << 22  # functions have many nodes and rarely any weights
_RELEASE_INTERVAL_BYTES = 1 << 24
_MAPPED_FIELD = 1000
_LENGTH_DELIMITED = 2
_TEXT = re.compile(rb"(\xef\xbb\xbf)?\s*(#[^\n]*\n\s*)*(#|[A-Za-z_]+\s*[:{<])")

_CONTENT, _FUNCTION = "content", "function"
# For each message that can contain tensor content: field number -> nested message type.
_PATHS: dict[str, dict[int, str]] = {
    "SavedModel": {2: "MetaGraphDef"},
    "MetaGraphDef": {2: "GraphDef"},
    "GraphDef": {1: "NodeDef", 2: "Library"},
    "Library": {1: _FUNCTION},
    "FunctionDef": {3: "NodeDef"},
    "NodeDef": {5: "AttrEntry"},
    "AttrEntry": {2: "AttrValue"},
    "AttrValue": {8: "TensorProto"},
    "TensorProto": {4: _CONTENT},
}


def read_varint(data: bytes | MappedFile, position: int) -> tuple[int, int]:
    """Return the varint at `position` and the position after it. Raises IndexError at the end of `data`."""
    value = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise IndexError("a varint is longer than ten bytes")


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def _encode_field(number: int, payload: bytes) -> bytes:
    return _encode_varint(number << 3 | _LENGTH_DELIMITED) + _encode_varint(len(payload)) + payload


def _encode_extent(start: int, stop: int) -> bytes:
    return _encode_field(_MAPPED_FIELD, b"\x08" + _encode_varint(start) + b"\x10" + _encode_varint(stop))


class ProtoFile:
    """A binary or text protobuf file."""

    def __init__(self, path: Path) -> None:
        self.mapping = MappedFile.open(path)
        self._released = 0

    def parse[M: Message](self, kind: type[M]) -> M:
        head = self.mapping[:4096]
        if not (_TEXT.match(head) or head.startswith((b"\xff\xfe", b"\xfe\xff"))):
            return self._parse_binary(kind, 0, len(self.mapping))
        from batchconv.readers.tensorflow.text import parse_text

        try:
            return parse_text(self.mapping[:], kind)
        except DiagnosticError:
            if not head.startswith(b"\n") or not re.search(rb"[\x00-\x08\x10-\x1a]", head):
                raise
        # A binary GraphDef starts with a newline byte, and the following bytes can resemble text.
        return self._parse_binary(kind, 0, len(self.mapping))

    def parse_function(self, stub: pb.FunctionDef) -> pb.FunctionDef:
        return self._parse_binary(pb.FunctionDef, *self.get_bounds(stub.mapped)) if stub.HasField("mapped") else stub

    def get_bounds(self, extent: pb.Extent) -> tuple[int, int]:
        if not extent.start <= extent.stop <= len(self.mapping):
            raise DiagnosticError(
                f"the extent {extent.start}:{extent.stop} points outside the file of {len(self.mapping)} bytes"
            )
        return extent.start, extent.stop

    def _parse_binary[M: Message](self, kind: type[M], start: int, stop: int) -> M:
        scanned = stop - start >= (_MIN_SCANNED_FUNCTION_BYTES if kind is pb.FunctionDef else _MIN_SCANNED_BYTES)
        try:
            return kind.FromString(
                self._strip_large_fields(kind.__name__, start, stop) if scanned else self.mapping[start:stop]
            )
        except (DecodeError, IndexError) as error:
            raise DiagnosticError(f"the file is not a {kind.__name__}, or is truncated or damaged") from error

    def _strip_large_fields(self, message: str, start: int, stop: int) -> bytes:
        data, paths, pieces = self.mapping, _PATHS[message], list[bytes]()
        position = copied = start
        while position < stop:
            field_start = position
            tag = data[position]
            position += 1
            if tag >= 0x80:
                tag, position = read_varint(data, field_start)
            if tag & 7 != _LENGTH_DELIMITED:
                position = _skip_number(data, tag, position)
                continue
            length = data[position]
            if length < 0x80:
                position += 1 + length
                continue
            if (high := data[position + 1]) < 0x80:  # a two-byte length, as for nearly every node
                position += 2 + (high << 7 | length & 0x7F)
                continue
            length, body = read_varint(data, position)
            position = body + length
            if length >= _MIN_SCANNED_BYTES and position <= stop and (inner := paths.get(tag >> 3)):
                pieces += (data[copied:field_start], self._encode_replacement(tag >> 3, inner, body, position))
                copied = position
                if position - self._released > _RELEASE_INTERVAL_BYTES:  # each page fault also maps adjacent pages
                    data.release(self._released, position)
                    self._released = position
        if position != stop:
            raise DecodeError("a field runs past the end of its message")
        pieces.append(data[copied:stop])
        return b"".join(pieces)

    def _encode_replacement(self, number: int, inner: str, start: int, stop: int) -> bytes:
        if inner == _CONTENT:
            return _encode_extent(start, stop)
        if inner == _FUNCTION:
            if self.mapping[start] == 1 << 3 | _LENGTH_DELIMITED:  # the signature, which holds the name, comes first
                length, body = read_varint(self.mapping, start + 1)
                return _encode_field(
                    number, self.mapping[start : min(body + length, stop)] + _encode_extent(start, stop)
                )
            inner = "FunctionDef"
        return _encode_field(number, self._strip_large_fields(inner, start, stop))


def _skip_number(data: MappedFile, tag: int, position: int) -> int:
    if tag & 7 not in (0, 1, 5) or tag < 8:
        raise DecodeError(f"invalid field tag {tag}")
    return read_varint(data, position)[1] if tag & 7 == 0 else position + (8 if tag & 7 == 1 else 4)
