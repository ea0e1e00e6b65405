"""Find the models in a directory, and the files of a model, by file name, so that any store is supported."""

import json
import os
import posixpath
import re
from collections import Counter, deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from batchconv.batch import storage
from batchconv.batch.layout import STATE_DIRECTORY
from batchconv.batch.storage import Catalog, FileInfo
from batchconv.batch.storage.remote import is_http

MODEL_SUFFIXES = frozenset({".pb", ".pbtxt", ".meta", ".h5", ".hdf5", ".keras", ".tflite", ".lite"})

_SAVED_MODEL_GRAPHS = ("saved_model.pb", "saved_model.pbtxt", "saved_model.cpb")
_SAVED_MODEL_DATA = ("variables", "assets")
_SAVED_MODEL_PARTS = {*_SAVED_MODEL_GRAPHS, *_SAVED_MODEL_DATA, "assets.extra", "fingerprint.pb", "keras_metadata.pb"}
_FIRST_TEXT_FIELD = re.compile(r"^\s*(\w+)\s*[:{<]", re.MULTILINE)
_GRAPH_FIELDS = ("node", "library", "versions", "version", "debug_info", "saved_model_schema_version")


class DiscoveredModel(NamedTuple):
    location: str
    path: str  # relative to the search root
    is_directory: bool

    @property
    def stem(self) -> str:
        return self.path if self.is_directory else posixpath.splitext(self.path)[0]


def is_saved_model(catalog: Catalog, directory: str) -> bool:
    return any(graph in catalog.list_children(directory) for graph in _SAVED_MODEL_GRAPHS)


class ModelFinder:
    """Ignores hidden files, `excluded_directories`, and the output directories of other runs."""

    def __init__(self, catalog: Catalog, excluded_directories: Collection[str] = ()) -> None:
        self.catalog = catalog
        self.skipped: dict[str, str] = {}  # the reason for each skipped location
        self._excluded_directories = {storage.resolve_location(location) for location in excluded_directories}

    def find_models(self, directory: str, suffixes: Collection[str] = MODEL_SUFFIXES) -> list[DiscoveredModel]:
        """Return the models under `directory`. Each directory is searched once, by the path with the fewest links."""
        self.catalog.preload(directory)
        models: list[DiscoveredModel] = []
        visited: dict[str, str] = {}
        links = deque([(directory, "")])
        while links:
            models += self._walk(*links.popleft(), suffixes, visited, links)
        return sorted(models, key=lambda model: () if model.location == directory else tuple(model.path.split("/")))

    def is_excluded(self, directory: str) -> bool:
        return storage.resolve_location(directory) in self._excluded_directories

    def _walk(
        self,
        directory: str,
        path: str,
        suffixes: Collection[str],
        visited: dict[str, str],
        links: deque[tuple[str, str]],
    ) -> Iterator[DiscoveredModel]:
        """`visited` maps resolved directories to their first location. Directory links are appended to `links`."""
        try:
            children = self.catalog.list_children(directory)
        except OSError:
            if not path:
                raise
            yield DiscoveredModel(directory, path, True)  # it may contain models, so it is reported as a failed one
            return
        if path and STATE_DIRECTORY in children:
            return
        first_location = visited.setdefault(storage.resolve_location(directory), directory)
        saved_model = is_saved_model(self.catalog, directory)
        # A link to one model, such as `latest`, names an output, unless it points back to its own directory.
        if saved_model and not (first_location != directory and directory.startswith(f"{first_location}/")):
            yield DiscoveredModel(directory, path or posixpath.basename(directory), True)
        elif first_location != directory:
            self.skipped[directory] = f"the same directory as {first_location}"
        if first_location != directory:
            return
        for name, is_directory in sorted(children.items()):
            if name.startswith(".") or (saved_model and name in _SAVED_MODEL_PARTS):
                continue
            location, child_path = posixpath.join(directory, name), posixpath.join(path, name)
            if is_directory:
                if self.is_excluded(location):
                    continue
                if os.path.islink(location):
                    links.append((location, child_path))
                else:
                    yield from self._walk(location, child_path, suffixes, visited, links)
            elif posixpath.splitext(name)[1].lower() in suffixes:
                if reason := self._get_skip_reason(location, children):
                    self.skipped[location] = reason
                else:
                    yield DiscoveredModel(location, child_path, False)

    def _get_skip_reason(self, location: str, siblings: Collection[str]) -> str | None:
        stem, suffix = posixpath.splitext(posixpath.basename(location))
        suffix = suffix.lower()
        if suffix == ".meta" and f"{stem}.index" not in siblings:
            return f"{stem}.index is missing"
        if suffix == ".h5" and stem.endswith(".weights"):
            return "a Keras weights file has no architecture"
        with suppress(OSError):  # the conversion reports the error
            if suffix == ".pbtxt" and (info := self.catalog.get_info(location)) and info.size:
                header = storage.read_file(location, 4096)
                first_field = _FIRST_TEXT_FIELD.search(header.decode(json.detect_encoding(header), errors="replace"))
                if first_field and first_field[1] not in _GRAPH_FIELDS:
                    return f"the first field {first_field[1]!r} is not a field of a GraphDef"
        return None


def derive_names(models: Collection[DiscoveredModel]) -> list[str]:
    """Return each model's path, without its suffix unless the suffix is needed for uniqueness."""
    name_counts = Counter(name for model in models for name in {model.stem, model.path})
    return [model.stem if name_counts[model.stem] == 1 else model.path for model in models]


def list_model_files(catalog: Catalog, source: str) -> dict[str, FileInfo]:
    """Return the files that converting `source` may read, by location. All are under the parent of `source`."""
    parent, name = posixpath.split(source)
    stem, suffix = posixpath.splitext(name)
    info = catalog.get_info(source)
    if storage.has_query(source):
        return {source: info} if info else {}
    if info and info.is_directory:
        catalog.preload(source)
        if is_saved_model(catalog, source):
            files = [*(f"{source}/{graph}" for graph in _SAVED_MODEL_GRAPHS), *_list_saved_model_data(catalog, source)]
        else:
            files = list(catalog.iterate_files(source))
    elif not info or suffix.lower() in (".meta", ".index"):
        prefix = stem if info else name
        name_prefixes = (f"{prefix}.meta", f"{prefix}.index", f"{prefix}.data-")
        try:
            siblings = sorted(catalog.list_children(parent))
        except OSError:
            if info or not is_http(source):
                raise
            siblings = []  # a server that forbids listings has still reported `source` as missing
        files = [source, *(f"{parent}/{file}" for file in siblings if file.startswith(name_prefixes))]
    elif name in _SAVED_MODEL_GRAPHS:
        files = [source, *_list_saved_model_data(catalog, parent)]
    else:
        return {source: info}
    return {file: file_info for file in files if (file_info := catalog.get_info(file)) and not file_info.is_directory}


def _list_saved_model_data(catalog: Catalog, directory: str) -> list[str]:
    return [file for part in _SAVED_MODEL_DATA for file in catalog.iterate_files(f"{directory}/{part}")]
