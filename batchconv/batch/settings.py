"""A job's settings: the conversion options and the execution policy, from the command line or a manifest."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from batchconv.batch import storage
from batchconv.batch.errors import RunError
from batchconv.batch.records import FILE_OPTIONS, ExecutionPolicy
from batchconv.options import Options

PATH_OPTIONS = (*FILE_OPTIONS, "dump_graphviz")

_DEFAULTS = {field.name: field.default for field in fields(Options)}


def split_settings(settings: Mapping[str, Any]) -> tuple[dict[str, Any], ExecutionPolicy]:
    """Validate `settings`, and return the conversion options that differ from their defaults and the policy."""
    validated = Options(**{name: value for name, value in settings.items() if name in _DEFAULTS})
    values = {name: getattr(validated, name) for name in settings if name in _DEFAULTS}
    # `overwrite` is an option of `convert`, but policy here, so that it does not invalidate the cache.
    options = {
        name: value
        for name, value in values.items()
        if value != _DEFAULTS[name] and name not in ExecutionPolicy._fields
    }
    if storage.is_remote(location := options.get("dump_graphviz", "/")):
        raise RunError(f"dump_graphviz must be a local directory; got the URI {location}")
    return options, ExecutionPolicy(**{name: settings[name] for name in ExecutionPolicy._fields if name in settings})


def resolve_paths(settings: Mapping[str, Any], base: str | None = None) -> dict[str, Any]:
    """Return `settings` with each path option made absolute, relative to `base` or the working directory."""
    locations = {name: storage.locate(str(settings[name]), base) for name in PATH_OPTIONS if settings.get(name)}
    return {**settings, **locations}
