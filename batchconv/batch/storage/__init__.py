"""File access by location: an absolute path or an fsspec URI.

Only a URI imports fsspec. Every failure is an `OSError`.
"""

import os
import posixpath
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from batchconv.batch.storage.remote import is_http, open_filesystem

_VERSION_FIELDS = ("ETag", "etag", "generation", "md5Hash")  # object stores' content identifiers
_FINE_RESOLUTION_NS, _COARSE_RESOLUTION_NS = 20_000_000, 2_000_000_000


class FileInfo(NamedTuple):
    is_directory: bool
    size: int = 0
    stat_fingerprint: str | None = None  # changes with the content; None if the store provides none
    is_stable: bool = True  # False while another write could still get the same timestamp


def is_remote(location: str) -> bool:
    return not location.startswith("/")


def locate(text: str, base: str | None = None) -> str:
    """Return the location for the path or URI `text`, relative to `base` or else the working directory."""
    text = text.removeprefix("file://")
    if "://" in text:
        return text if has_query(text) else text.rstrip("/")
    text = os.path.expanduser(text)
    if base is not None and is_remote(base) and not os.path.isabs(text):
        scheme, _, path = base.partition("://")
        return f"{scheme}://{posixpath.normpath(posixpath.join(path, text))}"
    path = os.path.join(base or os.getcwd(), text)
    # After a link, `..` is the parent of its target.
    return os.path.realpath(path) if ".." in path.split("/") else os.path.normpath(path)


def has_query(location: str) -> bool:
    """Return whether `location` is an HTTP URL with a query, such as a signed URL. It denotes exactly one file."""
    return is_http(location) and "?" in location


def strip_query(location: str) -> str:
    return location.partition("?")[0] if is_http(location) else location


def get_file_name(location: str) -> str:
    return posixpath.basename(strip_query(location))


def resolve_location(location: str) -> str:
    return location if is_remote(location) else os.path.realpath(location)


def describe_error(error: OSError) -> str:
    return f"{error.filename}: {error.strerror or type(error).__name__}" if error.filename else str(error)


def _is_safe_name(part: str) -> bool:
    """Return whether `part` is one path component. Object keys are arbitrary text, and become paths on download."""
    return part not in ("", ".", "..") and "/" not in part


def _parse_remote_info(details: dict[str, Any]) -> FileInfo:
    size = details.get("size") or 0
    version = next((details[name] for name in _VERSION_FIELDS if details.get(name)), None)
    return FileInfo(details["type"] == "directory", size, version and f"{size}:{version}")


def _read_local_info(path: str) -> FileInfo:
    status = os.stat(path)
    change_time_ns = status.st_ctime_ns
    resolution_ns = _FINE_RESOLUTION_NS if change_time_ns % 1_000_000_000 else _COARSE_RESOLUTION_NS
    stat_fingerprint = f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{change_time_ns}"
    return FileInfo(
        stat.S_ISDIR(status.st_mode), status.st_size, stat_fingerprint, time.time_ns() - change_time_ns > resolution_ns
    )


class Catalog:
    """File metadata and directory listings. Listings are cached, so create a new catalog to observe changes."""

    def __init__(self) -> None:
        self._children: dict[str, dict[str, bool]] = {}
        self._preloaded: set[str] = set()
        self._infos: dict[str, FileInfo] = {}
        self._errors: dict[str, OSError] = {}  # the client has already retried these

    def preload(self, directory: str) -> None:
        """List the remote tree under `directory` in a few requests, instead of one request per file."""
        if not is_remote(directory) or self._is_preloaded(directory):
            return
        with open_filesystem(directory) as (filesystem, root):
            listing = filesystem.find(root, detail=True)
        for path, details in listing.items():
            parts = path[len(root) :].removeprefix("/").split("/")
            if details["type"] == "directory" or not all(map(_is_safe_name, parts)):
                continue
            parent = directory
            for depth, part in enumerate(parts, 1):
                self._infos[parent] = FileInfo(True)
                self._children.setdefault(parent, {})[part] = depth < len(parts)
                parent = f"{parent}/{part}"
            self._infos[parent] = _parse_remote_info(details)
        self._preloaded.add(directory)

    def _is_preloaded(self, location: str) -> bool:
        while self._preloaded and location and location not in self._preloaded:
            location = location.rpartition("/")[0]
        return location in self._preloaded

    def get_info(self, location: str) -> FileInfo | None:
        if location in self._errors:
            raise self._errors[location]
        try:
            if not is_remote(location):
                return _read_local_info(location)
            if location in self._infos or self._is_preloaded(location):
                return self._infos.get(location)
            with open_filesystem(location) as (filesystem, path):
                return self._infos.setdefault(location, _parse_remote_info(filesystem.info(path)))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            self._errors[location] = error
            raise

    def list_children(self, directory: str) -> dict[str, bool]:
        """Map each name in `directory` to whether it is a directory. A missing directory is empty."""
        if directory not in self._children and not self._is_preloaded(directory):
            try:
                self._children[directory] = self._list_directory(directory)
            except (FileNotFoundError, NotADirectoryError):
                self._children[directory] = {}
        return self._children.get(directory, {})

    def _list_directory(self, directory: str) -> dict[str, bool]:
        if not is_remote(directory):
            with os.scandir(directory) as entries:
                return {e.name: os.path.isdir(e) if e.is_symlink() else e.is_dir() for e in entries}
        with open_filesystem(directory) as (filesystem, root):
            listed = {item["name"][len(root) :].strip("/"): item for item in filesystem.ls(root, detail=True)}
        infos = {name: _parse_remote_info(item) for name, item in listed.items() if _is_safe_name(name)}
        self._infos.update((f"{directory}/{name}", info) for name, info in infos.items())
        return {name: info.is_directory for name, info in infos.items()}

    def iterate_files(self, directory: str, visited: set[str] | None = None) -> Iterator[str]:
        visited = set() if visited is None else visited
        if (real_path := resolve_location(directory)) in visited:
            return
        visited.add(real_path)
        children = sorted(self.list_children(directory).items())
        for name, is_directory in children:
            yield from self.iterate_files(f"{directory}/{name}", visited) if is_directory else [f"{directory}/{name}"]


def read_file(location: str, limit: int | None = None) -> bytes:
    if is_remote(location):
        with open_filesystem(location) as (filesystem, path):
            return bytes(filesystem.cat_file(path, start=0, end=limit) if limit else filesystem.cat_file(path))
    with open(location, "rb") as file:
        return file.read(limit)


def write_file(location: str, chunks: Iterable[bytes]) -> None:
    """Write `chunks` to `location` atomically: a reader sees the old content or the new one."""
    if is_remote(location):
        content = b"".join(chunks)
        with open_filesystem(location) as (filesystem, path):
            _make_parent(filesystem, path)
            filesystem.pipe_file(path, content)
        return
    from batchconv.writers.atomic_write import write_atomically

    with write_atomically(Path(location)) as temporary_path, temporary_path.open("wb") as file:
        file.writelines(chunks)


def create_file(location: str, content: bytes) -> bool:
    """Write the remote file `location` unless it exists, and return whether it was written."""
    try:
        with open_filesystem(location) as (filesystem, path):
            _make_parent(filesystem, path)
            filesystem.pipe_file(path, content, mode="create")
    except FileExistsError:
        return False
    return True


def remove_file(location: str) -> None:
    with suppress(FileNotFoundError):
        if not is_remote(location):
            os.unlink(location)
            return
        with open_filesystem(location) as (filesystem, path):
            filesystem.rm_file(path)


def fetch_file(location: str, target: str) -> str:
    """Return a local path for `location`: itself if it is local, or else `target`, after downloading to it."""
    if not is_remote(location):
        return location
    os.makedirs(os.path.dirname(target), exist_ok=True)
    with open_filesystem(location) as (filesystem, path):
        filesystem.get_file(path, target)
    return target


def upload_file(source: str, location: str) -> None:
    with open_filesystem(location) as (filesystem, path):
        _make_parent(filesystem, path)
        filesystem.put_file(source, path)


def _make_parent(filesystem: Any, path: str) -> None:
    # Object stores (the asynchronous file systems) have no directories, and `makedirs` would create a bucket.
    if not filesystem.async_impl:
        filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
