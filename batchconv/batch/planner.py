"""Plan the jobs of a zoo: each model's name, options and output path."""

import fnmatch
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from batchconv.batch import storage
from batchconv.batch.discovery import MODEL_SUFFIXES, DiscoveredModel, ModelFinder, derive_names
from batchconv.batch.errors import RunError
from batchconv.batch.fingerprints import compute_digest
from batchconv.batch.layout import REPORT_FILES
from batchconv.batch.records import Job
from batchconv.batch.settings import resolve_paths, split_settings

_SUFFIXES = {"tflite": ".tflite", "graphviz": ".dot", "graphdef": ".pb"}  # by output format
_UNSAFE = re.compile(r'^[.\s]|^$|[\x00-\x1f\x7f\ud800-\udfff\\:*?"<>|]')
_MAX_COMPONENT_BYTES = 200  # leaves space for a digest and the suffix


def plan_jobs(zoo: str, overrides: Mapping[str, Any], finder: ModelFinder) -> list[Job]:
    """Return the jobs for `zoo`. `overrides` holds the options and policy fields set on the command line."""
    overrides = resolve_paths(overrides)
    info = finder.catalog.get_info(zoo)
    if info is None:
        raise RunError(f"{zoo} does not exist")
    if info.is_directory or posixpath.splitext(storage.get_file_name(zoo))[1].lower() in MODEL_SUFFIXES:
        models = (
            finder.find_models(zoo) if info.is_directory else [DiscoveredModel(zoo, storage.get_file_name(zoo), False)]
        )
        options, policy = split_settings(overrides)
        jobs = [Job(name, model.location, options, policy) for name, model in zip(derive_names(models), models)]
    else:
        from batchconv.batch.manifest import read_manifest

        jobs = read_manifest(zoo, overrides, finder)
    if not jobs:
        raise RunError(f"there are no models in {zoo}")
    return _assign_outputs(jobs)


def select_jobs(jobs: list[Job], only: Sequence[str], exclude: Sequence[str]) -> list[Job]:
    names = [job.name for job in jobs]
    selected = set() if only else set(names)
    for pattern in only:
        if not (matches := _match_names(names, pattern)):
            from batchconv.diagnostics import suggest_close_match

            raise RunError(f"no model name matches {pattern!r}. {suggest_close_match(pattern, names)}")
        selected |= matches
    selected = selected.difference(*(_match_names(names, pattern) for pattern in exclude))
    if not selected:
        raise RunError(f"--exclude {list(exclude)} removes every selected model")
    return [job for job in jobs if job.name in selected]


def _match_names(names: list[str], pattern: str) -> set[str]:
    return {pattern} if pattern in names else set(fnmatch.filter(names, pattern))


def _assign_outputs(jobs: list[Job]) -> list[Job]:
    """Use each job's name as its output path, with a digest if the name is unsafe or ambiguous as a path."""
    jobs_by_name: dict[str, Job] = {}
    for job in jobs:
        if (other := jobs_by_name.setdefault(job.name, job)) is not job:
            raise RunError(
                f"two models are named {job.name!r}: {other.source} and {job.source}. Give one a `name` in a manifest."
            )
    stems = [_sanitize_stem(job.name) for job in jobs]
    stem_counts = Counter(map(_normalize_case, stems))
    return [
        _assign_output(job, stem if stem_counts[_normalize_case(stem)] == 1 else _append_digest(stem, job.name))
        for job, stem in zip(jobs, stems)
    ]


def _assign_output(job: Job, stem: str) -> Job:
    options = job.options
    if "dump_graphviz" in options:
        options = options | {"dump_graphviz": f"{options['dump_graphviz']}/{stem}"}
    return job._replace(output=stem + _SUFFIXES[options.get("output_format", "tflite")], options=options)


def _sanitize_stem(name: str) -> str:
    *directories, file = [
        _UNSAFE.sub("_", part).encode()[:_MAX_COMPONENT_BYTES].decode(errors="ignore") for part in name.split("/")
    ]
    # A directory name must not collide with another model's output or with a report.
    directories = [part + "_" if part.lower().endswith((".tflite", *REPORT_FILES)) else part for part in directories]
    stem = "/".join([*directories, file])
    return stem if stem == name else _append_digest(stem, name)


def _append_digest(stem: str, name: str) -> str:
    return f"{stem}-{compute_digest(name)[:8]}"


def _normalize_case(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()
