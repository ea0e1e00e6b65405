"""Temporary TFLite files, for running a model or a part of one in LiteRT."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from batchconv.ir import Model
from batchconv.writers.tflite import WrittenModel, write_tflite
from gpu_kernels import Device


@contextmanager
def create_temporary_writer() -> Iterator[Callable[[Model], tuple[Path, WrittenModel]]]:
    """Yield a function that writes a model to a new temporary file. The files are deleted when the block exits."""
    file_counter = itertools.count()
    with tempfile.TemporaryDirectory(prefix="batchconv-") as directory:

        def write(model: Model) -> tuple[Path, WrittenModel]:
            path = Path(directory) / f"{next(file_counter)}.tflite"
            return path, write_tflite(model, path, Device("cpu"))

        yield write
