"""Reading a source model into the IR. The format is detected from the content, and only its reader is imported."""

import importlib
from pathlib import Path

from batchconv.builder import Context
from batchconv.diagnostics import ConversionError, DiagnosticError, Origin
from batchconv.ir import Model
from batchconv.options import Options
from batchconv.readers.kinds import Kind, Source, identify

__all__ = ["Kind", "Source", "identify", "read"]

# Each of these modules has `read(source, options, context) -> Model`.
_READERS = {
    Kind.GRAPHDEF: "tensorflow.graphdef",
    Kind.SAVED_MODEL: "tensorflow.saved_model",
    Kind.CHECKPOINT: "tensorflow.checkpoint",
    Kind.KERAS: "keras",
    Kind.TFLITE: "tflite",
}


def read(source: Source, options: Options, context: Context) -> Model:
    """Import `source` with constants folded and no rewrite rule applied. Raises `ConversionError` if it is rejected."""
    reader = importlib.import_module(f"{__name__}.{_READERS[source.kind]}")
    try:
        model: Model = reader.read(source, options, context)
    except DiagnosticError as error:
        raise ConversionError([error.to_problem(create_file_origin(source.path))]) from error
    return model


def create_file_origin(path: Path) -> Origin:
    return Origin(str(path), "file")
