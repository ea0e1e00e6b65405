"""Detecting the format of a source model."""

from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from batchconv.diagnostics import DiagnosticError

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")


class Kind(StrEnum):
    GRAPHDEF = "graphdef"
    SAVED_MODEL = "saved_model"
    CHECKPOINT = "checkpoint"
    KERAS = "keras"
    TFLITE = "tflite"


class Source(NamedTuple):
    kind: Kind
    path: Path  # the file that contains the graph

    def list_files(self) -> list[Path]:
        """Return every file that a conversion may read."""
        directory = self.path.parent
        if self.kind is Kind.SAVED_MODEL:
            auxiliary_files = [file for part in ("variables", "assets") for file in (directory / part).rglob("*")]
        elif self.kind is Kind.CHECKPOINT:
            index, shards = f"{self.path.stem}.index", f"{self.path.stem}.data-"
            auxiliary_files = [
                file for file in directory.iterdir() if file.name == index or file.name.startswith(shards)
            ]
        else:
            auxiliary_files = []
        return [self.path, *sorted(filter(Path.is_file, auxiliary_files))]


def identify(path: Path) -> Source:
    """Detect the format of `path`, or raise `DiagnosticError` if it is clearly not a model.

    A GraphDef has no magic number, so any unrecognized file is assumed to be one.
    """
    if path.is_dir():
        return _identify_directory(path)
    if not path.exists() or path.suffix == ".index":
        meta = path.with_suffix(".meta") if path.suffix == ".index" else path.with_name(path.name + ".meta")
        if not meta.is_file():
            raise DiagnosticError(
                f"the graph file {meta.name} is missing" if path.exists() else "the path does not exist"
            )
        path = meta
    if not path.is_file():
        raise DiagnosticError("the path is not a regular file")
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        raise DiagnosticError("the file is empty")
    if head.startswith(b"version https://git-lfs"):
        raise DiagnosticError("the file is a Git LFS pointer, not the model", "Run `git lfs pull`.")
    if head[4:8] == b"TFL3":
        return Source(Kind.TFLITE, path)
    if head.startswith((b"\x89HDF\r\n\x1a\n", b"PK\x03\x04")):
        return Source(Kind.KERAS, path)
    if head.startswith((b"\x08\x01\x12", b"saved_model_schema_version")) or path.name in SAVED_MODEL_FILES:
        return Source(Kind.SAVED_MODEL, path)
    return Source(Kind.CHECKPOINT if path.suffix.lower() == ".meta" else Kind.GRAPHDEF, path)


def _identify_directory(directory: Path) -> Source:
    for name in SAVED_MODEL_FILES:
        if (directory / name).is_file():
            return identify(directory / name)
    if (directory / "saved_model.cpb").exists():
        raise DiagnosticError(
            "the graph is a chunked saved_model.cpb, which only Google-internal builds write and read"
        )
    raise DiagnosticError("the directory has no saved_model.pb", "For a directory of models, use `batchconv run`.")
