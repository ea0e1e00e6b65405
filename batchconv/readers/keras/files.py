"""The two containers: a legacy HDF5 file, and the `.keras` zip archive."""

import json
import re
import struct
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from batchconv.diagnostics import DiagnosticError
from batchconv.readers.keras.hdf5 import Hdf5, check_expansion
from gpu_kernels import MappedFile

_CONFIG, _METADATA, _WEIGHTS = "config.json", "metadata.json", "model.weights.h5"
_VOCABULARY = re.compile(r"assets/(.+/)vocabulary\.txt")
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_CRC_CHUNK_BYTES = 1 << 22
_SAVE_MODEL_HINT = "Build the model in Keras, load these weights into it, and call `model.save`."


class KerasFile(NamedTuple):
    config: Any
    version: tuple[int, int]
    backend: str
    weights: Hdf5
    is_archive: bool
    vocabularies: Mapping[str, bytes] = {}  # of adapted lookup layers, by the layer's path


def open_file(path: Path) -> KerasFile:
    mapping = MappedFile.open(path)
    if mapping[:2] == b"PK":
        try:
            with zipfile.ZipFile(path) as archive:
                return _open_archive(archive, mapping)
        except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError, ValueError) as error:
            raise DiagnosticError(f"the zip archive is corrupt or truncated ({error})") from error
    file = Hdf5(mapping, 0, len(mapping))
    if (config := file.read_string_attribute("/", "model_config")) is None:
        if file.read_list_attribute("/", "layer_names") or "vars" in file.paths or "layers" in file.paths:
            raise DiagnosticError("the file contains only weights and no model config", _SAVE_MODEL_HINT)
        raise DiagnosticError("the HDF5 file contains no Keras model")
    version = _parse_version(file.read_string_attribute("/", "keras_version"))
    return KerasFile(
        _parse_json(config), version, file.read_string_attribute("/", "backend") or "tensorflow", file, is_archive=False
    )


def _open_archive(archive: zipfile.ZipFile, mapping: MappedFile) -> KerasFile:
    members = {member.filename: member for member in archive.infolist()}
    if _CONFIG not in members or _METADATA not in members:
        raise DiagnosticError(
            f"the zip archive lacks the Keras {_CONFIG} or {_METADATA}", "If the archive contains a model, extract it."
        )
    if _WEIGHTS not in members:
        raise DiagnosticError(
            f"the archive has no {_WEIGHTS}", "Save it again with `model.save` and its default settings."
        )
    vocabulary_paths = {name: match[1] for name in members if (match := _VOCABULARY.fullmatch(name))}
    check_expansion("the vocabularies", len(mapping), sum(members[name].file_size for name in vocabulary_paths))
    for name in (_CONFIG, _METADATA, _WEIGHTS, *vocabulary_paths):
        check_expansion(
            f"archive member {name}", min(members[name].compress_size, len(mapping)), members[name].file_size
        )
        if members[name].flag_bits & 1:
            raise DiagnosticError("the archive is encrypted")
        if members[name].compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DiagnosticError(
                f"archive member {name} uses compression method {members[name].compress_type}; only stored and "
                "deflate are supported"
            )

    def read_member(name: str) -> bytes:
        with archive.open(name) as member:
            return member.read(members[name].file_size)  # inflates at most the declared size

    metadata, config = _parse_json(read_member(_METADATA)), _parse_json(read_member(_CONFIG))
    version = _parse_version(metadata.get("keras_version") if isinstance(metadata, dict) else None)
    if (weights := members[_WEIGHTS]).compress_type == zipfile.ZIP_STORED:
        file = Hdf5(mapping, _locate_member_data(weights, mapping), weights.file_size)
    else:
        data = read_member(_WEIGHTS)
        file = Hdf5(data, 0, len(data))
    vocabularies = {path: read_member(name) for name, path in vocabulary_paths.items()}
    return KerasFile(config, version, "tensorflow", file, is_archive=True, vocabularies=vocabularies)


def _locate_member_data(member: zipfile.ZipInfo, mapping: MappedFile) -> int:
    """Validate the header and CRC of the uncompressed `member`, and return the offset of its data in `mapping`."""
    magic, name_length, extra_length = _LOCAL_HEADER.unpack_from(mapping, member.header_offset)
    start: int = member.header_offset + _LOCAL_HEADER.size + name_length + extra_length
    end, checksum = start + member.file_size, 0
    if magic != b"PK\x03\x04" or end > len(mapping):
        raise zipfile.BadZipFile(
            f"{member.filename} is not at offset {member.header_offset}, as the central directory declares"
        )
    for position in range(start, end, _CRC_CHUNK_BYTES):
        stop = min(position + _CRC_CHUNK_BYTES, end)
        checksum = zlib.crc32(memoryview(mapping)[position:stop], checksum)
        mapping.release(position, stop)
    if checksum != member.CRC:
        raise zipfile.BadZipFile(f"{member.filename} does not match its checksum")
    return start


def _parse_json(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DiagnosticError(f"the model config is not valid JSON ({error})") from error


def _parse_version(text: object) -> tuple[int, int]:
    if not (match := re.match(r"(\d{1,3})\.(\d{1,3})", str(text))):
        raise DiagnosticError(f"the file records no valid Keras version; got keras_version={text!r}")
    if match[1] not in ("2", "3"):
        raise DiagnosticError(
            f"the file was written by Keras {text}; only Keras 2 and 3 are supported",
            "Load the model in Keras 2 or 3 and save it again.",
        )
    return int(match[1]), int(match[2])
