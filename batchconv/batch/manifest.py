"""Read the YAML manifest. Its option keys are derived from the fields of `Options`."""

import dataclasses
import json
import posixpath
import re
import typing
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model

from batchconv._utils.printing import redact_credentials
from batchconv.batch import storage
from batchconv.batch.discovery import MODEL_SUFFIXES, DiscoveredModel, ModelFinder, derive_names, is_saved_model
from batchconv.batch.errors import RunError
from batchconv.batch.records import ExecutionPolicy, Job
from batchconv.batch.settings import PATH_OPTIONS, resolve_paths, split_settings
from batchconv.diagnostics import ConversionError, suggest_close_match
from batchconv.options import Options
from batchconv.options.field import Flag, get_flag

MANIFEST_VERSION = 1

_WILDCARD = re.compile(r"[*?\[]")
_STRICT = ConfigDict(extra="forbid", allow_inf_nan=False)

KeyPath = tuple[str | int, ...]  # keys and indices, from the document root


class _Unquoted(str):
    pass


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Loads scalars as strings for the schema to convert. YAML's implicit typing reads `2.10` as 2.1."""

    yaml_implicit_resolvers = {
        start: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        if not hasattr(node, "checked"):  # a merged mapping is visited again after flattening
            node.checked, seen = True, set()  # type: ignore[attr-defined]
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode):
                    if key.value in seen:
                        problem = f"the key {key.value!r} is duplicated"
                        raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                    seen.add(key.value)
        super().flatten_mapping(node)

    def construct_scalar(self, node: yaml.ScalarNode) -> str:
        text: str = super().construct_scalar(node)
        return text if node.style else _Unquoted(text)


def _infer_scalar_types(value: Any) -> Any:
    """Convert unquoted scalars in `value` as the command line does, for values with no type in the schema."""
    if isinstance(value, dict):
        return {key: _infer_scalar_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_infer_scalar_types(item) for item in value]
    if isinstance(value, _Unquoted):
        with suppress(ValueError):
            return json.loads(value.lower())
        return str(value)
    return value


def _build_option_field(field: "dataclasses.Field[Any]", hint: Any) -> tuple[Any, Any]:
    flag: Flag = get_flag(field)

    def parse_as_flag(value: Any) -> Any:
        if isinstance(value, str):
            return flag.parse(str(value))
        return _infer_scalar_types(value) if field.name == "constants" else value

    kind = str | None if field.name in PATH_OPTIONS else hint
    return Annotated[kind, BeforeValidator(parse_as_flag)], field.default


class _PolicySchema(BaseModel):
    model_config = _STRICT
    timeout: float = Field(ExecutionPolicy().timeout, gt=0)
    retries: int = Field(ExecutionPolicy().retries, ge=0)
    expect_failure: bool | Annotated[str, Field(min_length=1)] = Field(False, union_mode="left_to_right")


def _build_settings_model() -> type[BaseModel]:
    hints = typing.get_type_hints(Options)
    options: Any = {field.name: _build_option_field(field, hints[field.name]) for field in dataclasses.fields(Options)}
    return create_model("Settings", __base__=_PolicySchema, **options)


_Settings: Any = _build_settings_model()


class _Entry(_Settings):  # type: ignore[misc]
    source: str = Field(min_length=1)
    name: str | None = Field(None, min_length=1)
    exclude: Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)] = []
    variants: dict[str, _Settings | None] = {}


class _Manifest(BaseModel):
    model_config = _STRICT
    version: int
    defaults: _Settings | None = None
    models: list[Annotated[_Entry, BeforeValidator(lambda item: {"source": item} if isinstance(item, str) else item)]]


def _get_explicit_settings(section: BaseModel | None) -> dict[str, Any]:
    if section is None:
        return {}
    return {name: getattr(section, name) for name in _Settings.model_fields if name in section.model_fields_set}


def read_manifest(location: str, overrides: Mapping[str, Any], finder: ModelFinder) -> list[Job]:
    """Return the manifest's jobs. In increasing precedence: `defaults`, `overrides`, an entry, its variant."""
    return _ManifestReader(location, finder).read_jobs(overrides)


class _ManifestReader:
    def __init__(self, location: str, finder: ModelFinder) -> None:
        self._location, self._directory, self._finder = (
            location,
            posixpath.dirname(storage.strip_query(location)),
            finder,
        )
        self._errors: list[tuple[KeyPath, str]] = []
        self._root: yaml.Node | None = None

    def read_jobs(self, overrides: Mapping[str, Any]) -> list[Job]:
        manifest = self._parse_document()
        common_settings = resolve_paths(_get_explicit_settings(manifest.defaults), self._directory) | dict(overrides)
        jobs = []
        for index, (entry, models) in enumerate(zip(manifest.models, self._resolve_sources(manifest.models))):
            entry_settings = common_settings | resolve_paths(_get_explicit_settings(entry), self._directory)
            for variant, settings in entry.variants.items() or [("", None)]:
                try:
                    options, policy = split_settings(
                        entry_settings | resolve_paths(_get_explicit_settings(settings), self._directory)
                    )
                except (ConversionError, RunError) as error:
                    self._errors.append((("models", index, *(("variants", variant) if variant else ())), str(error)))
                    continue
                suffix = f".{variant}" if variant else ""
                jobs += [Job(name + suffix, source, options, policy) for source, name in models.items()]
        self._raise_errors()
        return jobs

    def _parse_document(self) -> _Manifest:
        content = storage.read_file(self._location)
        try:
            loader = _Loader(content)
            self._root = loader.get_single_node()
            document = loader.construct_document(self._root) if self._root else None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line if error.problem_mark else 0
            lines = content.decode(errors="replace").split("\n")[: line + 1]
            excerpt = redact_credentials(lines[-1])[:100]  # printed with repr, which shows tabs
            hint = " Put a pattern that starts with * in quotes." if "alias" in str(error) else ""
            if nbsp_lines := [number for number, text in enumerate(lines, 1) if "\xa0" in text]:
                hint += f" Line {nbsp_lines[-1]} has a non-breaking space."
            raise RunError(f"{self._location}, line {line + 1}: {error.problem}: {excerpt!r}.{hint}") from error
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            reason = str(error).partition("\n")[0]
            raise RunError(f"{self._location} is not YAML in UTF-8 or UTF-16: {reason}") from error
        if not isinstance(document, dict):
            raise RunError(
                f"{self._location} is not a manifest: expected a mapping with the keys `version` and `models`"
            )
        if str(version := document.get("version", MANIFEST_VERSION)) != str(MANIFEST_VERSION):
            raise RunError(
                f"{self._location} has version {version!r}, but this batchconv reads version {MANIFEST_VERSION}"
            )
        try:
            return _Manifest.model_validate(document)
        except ValidationError as error:
            self._errors += [
                (error_detail["loc"], _describe_validation_error(error_detail)) for error_detail in error.errors()
            ]
            self._raise_errors()
            raise

    def _resolve_sources(self, entries: list[_Entry]) -> list[dict[str, str]]:
        """Return each entry's job names by source. A single-model entry removes its source from every group."""
        sources = [storage.locate(entry.source, self._directory) for entry in entries]
        groups = {
            index: dict(self._expand_group(entry, source, index))
            for index, (entry, source) in enumerate(zip(entries, sources))
            if self._is_group(entry, source)
        }
        single_sources = {source for index, source in enumerate(sources) if index not in groups}
        inherited = {source: name for group in groups.values() for source, name in group.items()}
        models = []
        for index, (entry, source) in enumerate(zip(entries, sources)):
            if index in groups:
                models.append({source: name for source, name in groups[index].items() if source not in single_sources})
                continue
            if entry.exclude:
                self._errors.append(
                    (
                        ("models", index, "exclude"),
                        f"exclude requires a directory or a pattern, but {entry.source!r} is one model",
                    )
                )
            stem, suffix = posixpath.splitext(storage.get_file_name(source))
            default_name = stem if suffix.lower() in MODEL_SUFFIXES else stem + suffix
            models.append({source: entry.name or inherited.get(source) or default_name})
        return models

    def _is_group(self, entry: _Entry, source: str) -> bool:
        if storage.has_query(source):
            return False
        try:
            info = self._finder.catalog.get_info(source)
        except OSError:  # reported as the failure of this model, so that the others still convert
            return False
        if info is None:
            return bool(_WILDCARD.search(entry.source))
        return info.is_directory and not is_saved_model(self._finder.catalog, source)

    def _expand_group(self, entry: _Entry, source: str, index: int) -> Iterator[tuple[str, str]]:
        if self._finder.catalog.get_info(source):
            if self._finder.is_excluded(source) and not entry.exclude:
                error_detail = f"{entry.source!r} is the output directory or the baseline, whose files are not sources"
                self._errors.append((("models", index, "source"), f"{error_detail}. Use a pattern, or `exclude`"))
            matches = self._finder.find_models(source)
        else:
            wildcard = _WILDCARD.search(entry.source)
            assert wildcard is not None
            root_length = entry.source.rfind("/", 0, wildcard.start()) + 1
            root, pattern = (
                storage.locate(entry.source[:root_length], self._directory),
                entry.source[root_length:].rstrip("/"),
            )
            suffixes = MODEL_SUFFIXES | ({posixpath.splitext(pattern)[1].lower()} - {""})
            matches = _filter_by_pattern(self._finder.find_models(root, suffixes), pattern)
        if not matches:
            self._errors.append((("models", index, "source"), f"no model matches {entry.source!r}"))
        excluded = {model for pattern in entry.exclude for model in _filter_by_pattern(matches, pattern.rstrip("/"))}
        matches = [model for model in matches if model not in excluded]
        prefix = f"{entry.name}/" if entry.name else ""
        return ((model.location, prefix + name) for model, name in zip(matches, derive_names(matches)))

    def _raise_errors(self) -> None:
        if self._errors:
            lines = [
                f"{self._location}, line {self._find_line_number(key_path)}: {_format_key_path(key_path)}: {reason}"
                for key_path, reason in self._errors
            ]
            raise RunError("\n".join(lines))

    def _find_line_number(self, key_path: KeyPath) -> int:
        assert self._root is not None
        node, line = self._root, self._root.start_mark.line
        for step in key_path:
            if isinstance(node, yaml.MappingNode):
                marked_node, node = next(((key, value) for key, value in node.value if key.value == step), (node, node))
            elif isinstance(node, yaml.SequenceNode) and isinstance(step, int):
                marked_node = node = node.value[step]
            else:
                break
            line = marked_node.start_mark.line
        return line + 1


def _filter_by_pattern(models: list[DiscoveredModel], pattern: str) -> list[DiscoveredModel]:
    """Return the `models` that match `pattern`, or are inside a directory that matches it."""
    from fsspec.utils import glob_translate

    try:
        expression = re.compile(f"{glob_translate(_normalize_suffix(pattern))}|{glob_translate(pattern + '/**')}")
    except (ValueError, re.error) as error:
        raise RunError(f"{pattern!r} is not a valid pattern: {error}") from error
    return [
        model
        for model in models
        if expression.match(model.path)
        or expression.match(_normalize_suffix(model.path))
        or (model.is_directory and expression.match(f"{model.path}/saved_model.pb"))
    ]


def _normalize_suffix(path: str) -> str:
    """Suffixes are case-insensitive in patterns, as they are in directory searches."""
    stem, suffix = posixpath.splitext(path)
    return stem + suffix.lower()


def _format_key_path(key_path: KeyPath) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in key_path).removeprefix(".")


def _describe_validation_error(error_detail: Any) -> str:
    key_path = error_detail["loc"]
    if error_detail["type"] == "extra_forbidden":
        owner = (
            _Manifest if len(key_path) == 1 else _Entry if key_path[0] == "models" and len(key_path) == 3 else _Settings
        )
        return f"unknown key. {suggest_close_match(str(key_path[-1]), owner.model_fields)}"
    if error_detail["type"] == "missing":
        return "required key is missing" + (f". Add `version: {MANIFEST_VERSION}`." if key_path == ("version",) else "")
    message = "Input should be a mapping" if error_detail["type"] == "model_type" else error_detail["msg"]
    actual = (
        f"; got {error_detail['input']!r}"
        if isinstance(error_detail["input"], str) and message.startswith("Input")
        else ""
    )
    return f"{message.removeprefix('Value error, ').replace('Input should', 'the value should')}{actual}"
