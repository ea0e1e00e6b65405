"""Content digests, and cheaper stat fingerprints, of everything that a conversion depends on."""

import errno
import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

import batchconv
from batchconv.batch.discovery import list_model_files
from batchconv.batch.records import FILE_OPTIONS
from batchconv.batch.storage import Catalog, FileInfo

_CHUNK_BYTES = 1 << 18
_LIBRARIES = ("ai-edge-litert", "flatbuffers", "ml_dtypes", "numpy")  # these compute, write or verify outputs


def compute_digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, default=repr).encode())


def compute_file_digest(path: str) -> str:
    digest = xxhash.xxh3_128()
    # Without O_NONBLOCK, opening a FIFO would block until it has a writer.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        remaining_bytes = os.fstat(descriptor).st_size
        while remaining_bytes > 0 and (chunk := os.read(descriptor, min(remaining_bytes, _CHUNK_BYTES))):
            digest.update(chunk)
            remaining_bytes -= len(chunk)
    finally:
        os.close(descriptor)
    return digest.hexdigest()


@functools.cache
def get_converter_version() -> str:
    """Return the release number and a digest of the source code, which can change within one release number."""
    root = Path(batchconv.__file__).parents[1]
    # Exclude hidden files, such as editors' dangling lock links.
    files = [file for package in ("batchconv", "gpu_kernels") for file in (root / package).rglob("[!.]*.py")]
    digests = sorted((str(file.relative_to(root)), compute_file_digest(str(file))) for file in files)
    return f"{batchconv.__version__}+{compute_digest(digests)[:12]}"


@functools.cache
def get_library_versions() -> list[str]:
    from importlib.metadata import distributions

    return [package.version for name in _LIBRARIES for package in distributions(name=name)]


def compute_config_digest(options: Mapping[str, Any]) -> str:
    settings = {name: value for name, value in options.items() if name not in FILE_OPTIONS}
    return compute_digest([get_converter_version(), get_library_versions(), sorted(settings.items())])


def _list_sample_files(catalog: Catalog, directory: str) -> dict[str, FileInfo]:
    """Return the files under `directory`, except hidden ones, which calibration does not read."""
    catalog.preload(directory)
    locations = [location for location in catalog.iterate_files(directory) if "/." not in location[len(directory) :]]
    return {location: info for location in locations if (info := catalog.get_info(location))}


class InputFiles(NamedTuple):
    """The files that a conversion reads."""

    model_files: dict[str, FileInfo]
    option_files: dict[str, tuple[str, FileInfo]]  # the location and metadata, by option name
    sample_files: dict[str, FileInfo]  # the contents of a calibration directory

    @staticmethod
    def from_source(catalog: Catalog, source: str, options: Mapping[str, Any]) -> "InputFiles":
        model_files = list_model_files(catalog, source)
        if not model_files and not catalog.get_info(source):
            raise FileNotFoundError(errno.ENOENT, "the source does not exist", source)
        option_files, sample_files = {}, {}
        for option in FILE_OPTIONS:
            if location := options.get(option):
                info = catalog.get_info(location)
                if info and info.is_directory and option == "calibration":
                    sample_files = _list_sample_files(catalog, location)
                elif not info or info.is_directory:
                    raise FileNotFoundError(errno.ENOENT, f"the {option} file does not exist", location)
                option_files[option] = location, info
        return InputFiles(model_files, option_files, sample_files)

    @property
    def files(self) -> dict[str, FileInfo]:
        option_files = {location: info for location, info in self.option_files.values() if not info.is_directory}
        return self.model_files | option_files | self.sample_files

    @property
    def size(self) -> int:
        """The bytes that a conversion may hold in memory. Samples in a directory are streamed."""
        return sum(info.size for location, info in self.files.items() if location not in self.sample_files)

    def list_versions(self) -> list[tuple[str, str | None]]:
        return [(location, info.stat_fingerprint) for location, info in self.files.items()]

    def compute_stat_fingerprint(self, config_digest: str) -> str | None:
        """Return a digest of `config_digest` and the files' metadata, or None if metadata cannot detect a change."""
        if not all(info.stat_fingerprint and info.is_stable for info in self.files.values()):
            return None
        return compute_digest(
            [config_digest, self.list_versions(), [(name, file) for name, (file, _) in self.option_files.items()]]
        )
