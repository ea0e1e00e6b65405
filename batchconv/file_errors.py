"""Reporting I/O and resource errors as diagnostics that name the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from batchconv.diagnostics import ConversionError, DiagnosticError, Origin, Problem
from batchconv.readers import create_file_origin
from gpu_kernels import DeviceError


@contextmanager
def report_file_errors(path: Path) -> Iterator[None]:
    """Convert file, memory and device errors in the block into a `ConversionError` for `path`."""
    try:
        yield
    except DiagnosticError as error:
        raise ConversionError([error.to_problem(create_file_origin(path))]) from error
    except OSError as error:
        raise create_file_error(path, error.strerror or str(error)) from error
    except MemoryError as error:
        raise create_file_error(path, "there is not enough memory to process the file") from error
    except DeviceError as error:
        raise ConversionError([Problem(Origin("device", "option"), str(error))]) from error


def create_file_error(path: Path, reason: str) -> ConversionError:
    return ConversionError([Problem(create_file_origin(path), reason)])
