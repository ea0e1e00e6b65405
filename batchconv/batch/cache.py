"""The results of previous runs in an output directory.

The cache is a directory of numbered JSON Lines segments, in which the last line for a job name takes precedence. A
truncated line, or one of a later format version, is ignored, which causes a cache miss and never a wrong file.
"""

import json
import os
from collections.abc import Iterable
from dataclasses import fields

from batchconv.batch import storage
from batchconv.batch.records import CacheEntry, TaskResult

CACHE_VERSION = 1
_SUFFIX = ".jsonl"
_ENTRY_KEYS = ("key", "stamp", "output_digest", "output_stamp")  # the stored names of `CacheEntry`'s fields
_RESULT_FIELDS = [field.name for field in fields(TaskResult) if field.name not in ("cache_entry", "log")]


class Cache:
    def __init__(self, directory: str) -> None:
        self._directory = directory
        names = [
            name.removesuffix(_SUFFIX) for name in storage.Catalog().list_children(directory) if name.endswith(_SUFFIX)
        ]
        self._segments = sorted(int(name) for name in names if name.isdecimal())
        self._can_append = False
        self.results: dict[str, TaskResult] = {}
        for segment in self._segments:
            self.results.update(
                filter(None, map(_decode_line, storage.read_file(self._get_segment_path(segment)).splitlines()))
            )

    def record_results(self, results: Iterable[tuple[str, TaskResult]]) -> None:
        """Store each of `results` that has a cache entry, before returning."""
        cacheable = {name: task_result for name, task_result in results if task_result.cache_entry}
        if not cacheable:
            return
        self.results.update(cacheable)
        lines = [_encode_line(*item) for item in cacheable.items()]
        if self._can_append:
            with open(self._get_segment_path(self._segments[-1]), "ab") as file:
                file.writelines(lines)
        else:
            self._add_segment(lines)
            self._can_append = not storage.is_remote(self._directory)  # object stores have no append

    def compact(self) -> None:
        if len(self._segments) > 1:
            self._add_segment(_encode_line(*item) for item in self.results.items())
            for segment in self._segments[:-1]:
                storage.remove_file(self._get_segment_path(segment))
            del self._segments[:-1]

    def _add_segment(self, lines: Iterable[bytes]) -> None:
        segment = self._segments[-1] + 1 if self._segments else 1
        storage.write_file(self._get_segment_path(segment), lines)
        self._segments.append(segment)

    def _get_segment_path(self, segment: int) -> str:
        return os.path.join(self._directory, f"{segment}{_SUFFIX}")


def _encode_line(name: str, task_result: TaskResult) -> bytes:
    assert task_result.cache_entry is not None
    stored = {field: getattr(task_result, field) for field in _RESULT_FIELDS}
    entry = dict(zip(_ENTRY_KEYS, task_result.cache_entry, strict=True))
    line = {"version": CACHE_VERSION, "name": name, "receipt": entry, "outcome": stored}
    return json.dumps(line, separators=(",", ":")).encode() + b"\n"


def _decode_line(line: bytes) -> tuple[str, TaskResult] | None:
    try:
        stored = json.loads(line)
        if stored["version"] == CACHE_VERSION:
            entry = CacheEntry(*(stored["receipt"][key] for key in _ENTRY_KEYS))
            return stored["name"], TaskResult(**stored["outcome"], cache_entry=entry)
    except (ValueError, TypeError, KeyError):
        pass
    return None
