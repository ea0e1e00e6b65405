"""A TFRecord file of `tf.train.Example` messages, optionally compressed with gzip."""

import gzip
import io
import struct
import zlib
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from fastcrc import crc32
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from batchconv.diagnostics import DiagnosticError, format_names
from batchconv.ir import Node
from batchconv.ir.types import STRING
from batchconv.quantize.datasets.dataset import LABEL_KEYS, Dataset, ModelInputs, report_read_errors, reshape_values
from batchconv.quantize.datasets.images import decode_image
from batchconv.quantize.datasets.sequence import Label
from batchconv.quantize.datasets.spool import Spool
from gpu_kernels import HostArray

_HEADER = struct.Struct("<QI")  # the length of the record, and the checksum of that length
_IMAGE_KEYS = ("image/encoded", "image", "image_raw")
# Wire-compatible with tensorflow/core/example/example.proto.
_SCHEMA = """
name: "example.proto"
message_type { name: "Bytes" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Integers" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type { name: "Feature" field { name: "bytes" number: 1 type_name: "Bytes" }
  field { name: "floats" number: 2 type_name: "Floats" } field { name: "integers" number: 3 type_name: "Integers" } }
message_type { name: "Entry" field { name: "key" number: 1 type: TYPE_BYTES }
  field { name: "value" number: 2 type_name: "Feature" } }
message_type { name: "Features" field { name: "entries" number: 1 label: LABEL_REPEATED type_name: "Entry" } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""


def open_tfrecord(path: str, inputs: ModelInputs) -> Dataset:
    records, labels = Spool[bytes](), list[Label]()
    with report_read_errors(path, zlib.error, DecodeError):
        for record in _iterate_records(path):
            records.append(record)
            features = _parse_features(record)
            values = next((features[key] for key in LABEL_KEYS if key in features), None)
            if values is not None and values.size == 1 and values.dtype.kind != "f":
                labels.append(values[0].decode(errors="replace") if values.dtype == STRING else int(values[0]))
    return Dataset(
        len(records),
        lambda index: _decode_record(records.read_item(index), inputs),
        lambda index: f"{path}, record {index}",
        labels if len(labels) == len(records) else None,
    )


def _compute_masked_crc(data: bytes) -> int:
    crc = crc32.iscsi(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _is_valid_header(header: bytes) -> bool:
    return len(header) == _HEADER.size and _HEADER.unpack(header)[1] == _compute_masked_crc(header[:8])


def _iterate_records(path: str) -> Iterator[bytes]:
    with open(path, "rb") as stored:
        header = stored.peek(_HEADER.size)[: _HEADER.size]
        file = gzip.GzipFile(fileobj=stored) if header[:2] == b"\x1f\x8b" and not _is_valid_header(header) else stored
        index = 0
        while header := file.read(_HEADER.size):
            if not index and not _is_valid_header(header):
                raise DiagnosticError(
                    f"{path!r} is not an .npz, .npy, .csv or TFRecord file",
                    "Give one of those, or a directory of images, WAV or .npy files.",
                )
            record = file.read(_HEADER.unpack(header)[0]) if _is_valid_header(header) else None
            if record is None or file.read(4) != struct.pack("<I", _compute_masked_crc(record)):
                raise ValueError(f"record {index} is truncated or has a wrong checksum")
            yield record
            index += 1


@cache
def _create_example_class() -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def _parse_features(record: bytes) -> dict[str, HostArray]:
    dtypes: dict[str, Any] = {"bytes": STRING, "floats": np.float32, "integers": np.int64}
    return {
        entry.key.decode(errors="replace"): np.array(list(values.value), dtypes[field.name])
        for entry in _create_example_class().FromString(record).features.entries
        for field, values in entry.value.ListFields()
    }


def _decode_record(record: bytes, inputs: ModelInputs) -> dict[str, HostArray]:
    features = _parse_features(record)
    matches = {key: (key, node) for key in features if (node := inputs.find_node(key))}
    if not matches and len(inputs.required_names) == 1:
        name, node = inputs.get_sole_input("a TFRecord file")
        keys = [key for key in _IMAGE_KEYS if key in features] or [key for key in features if key not in LABEL_KEYS]
        if node.dtype == STRING:  # the model parses the message
            return {name: reshape_values(np.array([record], STRING), name, node)}
        matches = {keys[0]: (name, node)} if len(keys) == 1 else {}
    if not matches:
        raise DiagnosticError(
            f"no feature is named for an input: the record has {format_names(sorted(features))}, "
            f"and the model takes {format_names(inputs.required_names)}"
        )
    return {name: _decode_feature(features[key], name, node, inputs) for key, (name, node) in matches.items()}


def _decode_feature(values: HostArray, name: str, node: Node, inputs: ModelInputs) -> HostArray:
    if values.dtype == STRING and node.dtype != STRING and values.size == 1:
        return decode_image(io.BytesIO(values[0]), name, node, inputs.context.options)
    return reshape_values(values, name, node)
