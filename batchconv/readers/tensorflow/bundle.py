"""Tensor bundles: the `.index` and `.data-*` files of checkpoints and SavedModels."""

import math
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from fastcrc import crc32
from google.protobuf.message import DecodeError

from batchconv.builder import Context
from batchconv.diagnostics import DiagnosticError
from batchconv.readers.tensorflow import messages_pb2 as pb
from batchconv.readers.tensorflow.tensors import ConstantMetadata, check_valid_shapes, decode_dims, decode_dtype
from batchconv.readers.tensorflow.wire import read_varint
from gpu_kernels import HostArray, MappedFile

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
_CHECKSUM_CHUNK_BYTES = 1 << 23
_MIN_MAPPED_BYTES = 1 << 14
_MAX_TABLE_EXPANSION = 256  # maximum expansion ratio: keys are prefix-compressed, and blocks may be compressed
_MAX_SNAPPY_EXPANSION = 32  # above the maximum expansion ratio of Snappy


def _mask_crc(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _decompress_block(block: bytes) -> bytes:
    from cramjam import DecompressionError, snappy

    try:
        if snappy.decompress_raw_len(block) > _MAX_SNAPPY_EXPANSION * len(block):
            raise IndexError("a compressed block declares an impossible uncompressed length")
        return bytes(snappy.decompress_raw(block))
    except DecompressionError as error:
        raise IndexError("a compressed block is damaged") from error


def _iterate_block(data: bytes, handle: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the keys and values of the LevelDB table block that `handle` locates in `data`."""
    start, position = read_varint(handle, 0)
    stop = start + read_varint(handle, position)[0]
    if _mask_crc(crc32.iscsi(data[start : stop + 1])) != struct.unpack_from("<I", data, stop + 1)[0]:
        raise IndexError("a block fails its checksum")
    if data[stop] > 1:
        raise IndexError(f"a block has the unknown compression type {data[stop]}")
    if data[stop]:
        data = _decompress_block(data[start:stop])
        start, stop = 0, len(data)
    stop -= 4 + 4 * struct.unpack_from("<I", data, stop - 4)[0]
    key, position = b"", start
    while position < stop:
        shared, position = read_varint(data, position)
        added, position = read_varint(data, position)
        length, position = read_varint(data, position)
        key = key[:shared] + data[position : position + added]
        position += added + length
        yield key, data[position - length : position]


def read_table(data: bytes) -> dict[bytes, bytes]:
    if not data.endswith(_MAGIC):
        raise IndexError("the table's magic number is missing")
    footer = data[-_FOOTER_BYTES:]
    handle = footer[read_varint(footer, read_varint(footer, 0)[1])[1] :]
    table, remaining_bytes = {}, _MAX_TABLE_EXPANSION * len(data)
    for _, block in _iterate_block(data, handle):
        for key, value in _iterate_block(data, block):
            table[key] = value
            if (remaining_bytes := remaining_bytes - len(key) - len(value) - 8) < 0:
                raise IndexError(f"the decoded table exceeds {_MAX_TABLE_EXPANSION} times the file size")
    return table


def _encode_ordered_number(value: int) -> bytes:
    size = next(size for size in range(1, 11) if (value if value >= 0 else ~value) < 1 << (7 * size - 1))
    return ((value % (1 << 8 * size)) ^ (((1 << size) - 1) << 7 * size)).to_bytes(size, "big")


def _encode_slice_key(name: bytes, ranges: list[tuple[int, int]]) -> bytes:
    numbers = b"".join(_encode_ordered_number(number) for pair in ranges for number in pair)
    return b"\0" + name + b"\0\1" + bytes([1, len(ranges)]) + numbers


class Bundle:
    def __init__(self, prefix: Path, context: Context) -> None:
        self._prefix, self._shards = prefix, dict[int, MappedFile]()
        self._arrays: dict[bytes, HostArray] = {}
        index = prefix.with_name(prefix.name + ".index")
        if not index.is_file():
            raise DiagnosticError(f"the variables' index, {index}, is missing")
        try:
            stored = read_table(index.read_bytes())
            self._header = pb.BundleHeader.FromString(stored.pop(b""))
            self._entries = {key: pb.BundleEntry.FromString(value) for key, value in stored.items()}
        except (IndexError, KeyError, OverflowError, struct.error, DecodeError) as error:
            raise DiagnosticError(f"the variables' index, {index}, is truncated or damaged") from error
        if self._header.endianness:
            raise DiagnosticError("the variables were saved on a big-endian machine")
        self._declared: dict[bytes, ConstantMetadata] = {}
        self._errors: dict[bytes, DiagnosticError | None] = {}
        for key, entry in self._entries.items():
            try:
                dtype = decode_dtype(entry.dtype)
            except DiagnosticError as dtype_error:
                self._errors[key] = dtype_error
                continue
            dims = decode_dims(entry.shape) or ()
            size = math.prod(dims) * dtype.itemsize if entry.slices or dtype.hasobject else entry.size
            self._declared[key] = ConstantMetadata(dtype, dims, size)
        self._errors.update(zip(self._declared, check_valid_shapes(list(self._declared.values()), context)))

    def __contains__(self, key: bytes) -> bool:
        return key in self._entries

    def read(self, key: bytes, slice_spec: str = "") -> HostArray:
        """Return the checksummed tensor `key`, as a view of its shard if large. `slice_spec` has RestoreV2's syntax."""
        if not slice_spec:
            return self._read_tensor(key)
        try:
            parts = [part.split(",") for part in slice_spec.split()[-1].split(":")]
            ranges = [(0, -1) if part == ["-"] else (int(part[0]), int(part[1])) for part in parts]
        except (IndexError, ValueError):
            raise DiagnosticError(f"{slice_spec!r} is not a slice of a variable") from None
        if len(ranges) < 256 and (stored := _encode_slice_key(key, ranges)) in self._entries:
            return self._read_tensor(stored)
        return self._read_tensor(key)[_to_slices(ranges)]

    def _read_tensor(self, key: bytes) -> HostArray:
        if key not in self._arrays:
            name = key.decode(errors="replace")
            if key not in self._entries:
                raise DiagnosticError(f"the checkpoint has no value for {name!r}")
            if error := self._errors[key]:
                raise DiagnosticError(f"the checkpoint's {name!r} is damaged: {error.reason}")
            if self._declared[key].dtype.names:
                raise DiagnosticError(f"the checkpoint's {name!r} is not a plain tensor")
            self._arrays[key] = self._assemble_slices(key) if self._entries[key].slices else self._read_from_shard(key)
        return self._arrays[key]

    def _assemble_slices(self, key: bytes) -> HostArray:
        dtype, dims, _ = self._declared[key]
        slices = [
            [(r.start, r.length if r.HasField("length") else -1) for r in s.extent] for s in self._entries[key].slices
        ]
        parts = [self._read_tensor(_encode_slice_key(key, ranges)) for ranges in slices]
        if sum(part.size for part in parts) != math.prod(dims):
            raise DiagnosticError(f"the checkpoint holds only part of {key.decode(errors='replace')!r}")
        array = np.zeros(dims, dtype)
        for ranges, part in zip(slices, parts):
            if len(ranges) != len(dims) or array[_to_slices(ranges)].shape != part.shape:
                raise DiagnosticError(
                    f"the slices of {key.decode(errors='replace')!r} do not match its shape {list(dims)}"
                )
            array[_to_slices(ranges)] = part
        return array

    def _read_from_shard(self, key: bytes) -> HostArray:
        entry, (dtype, dims, _) = self._entries[key], self._declared[key]
        if not math.prod(dims):
            return np.empty(dims, dtype)
        shard = self._shards.get(entry.shard_id) or self._open_shard(entry.shard_id)
        start, stop = entry.offset, entry.offset + entry.size
        if not 0 <= start <= stop <= len(shard):
            raise DiagnosticError(f"the variables' shard {self._get_shard_path(entry.shard_id)} is truncated")
        if dtype.hasobject:
            array, crc = _decode_strings(shard[start:stop], dims)
        elif entry.size < _MIN_MAPPED_BYTES:
            data = shard[start:stop]
            array, crc = np.ndarray(dims, dtype, data), crc32.iscsi(data)
        else:
            array, crc = shard.get_array_view(start, dims, dtype), 0
            for chunk in range(start, stop, _CHECKSUM_CHUNK_BYTES):
                end = min(chunk + _CHECKSUM_CHUNK_BYTES, stop)
                crc = crc32.iscsi(memoryview(shard)[chunk:end], crc)
                shard.release(chunk, end)
        if _mask_crc(crc) != entry.crc32c:
            raise DiagnosticError(
                f"the value in {self._get_shard_path(entry.shard_id)} is damaged: the checksum does not match"
            )
        return array

    def _get_shard_path(self, shard: int) -> Path:
        return Path(f"{self._prefix}.data-{shard:05}-of-{self._header.num_shards:05}")

    def _open_shard(self, shard: int) -> MappedFile:
        path = self._get_shard_path(shard)
        if not path.is_file() or not path.stat().st_size:
            raise DiagnosticError(f"the variables' shard {path} is missing or empty")
        self._shards[shard] = MappedFile.open(path)
        return self._shards[shard]


def _to_slices(ranges: list[tuple[int, int]]) -> tuple[slice, ...]:
    return tuple(slice(start, None if length < 0 else start + length) for start, length in ranges)


def _decode_strings(data: bytes, dims: tuple[int, ...]) -> tuple[HostArray, int]:
    """Return the string array in `data` and its checksum, which covers the lengths as uint32 rather than as varints."""
    lengths, position = [], 0
    try:
        for _ in range(math.prod(dims)):
            length, position = read_varint(data, position)
            lengths.append(length)
        crc = crc32.iscsi(struct.pack(f"<{len(lengths)}I", *lengths) + data[position:])
    except (IndexError, struct.error):
        raise DiagnosticError("a string tensor in the checkpoint is damaged") from None
    strings, position = np.empty(len(lengths), object), position + 4
    for index, length in enumerate(lengths):
        strings[index] = data[position : position + length]
        position += length
    return strings.reshape(dims), crc
