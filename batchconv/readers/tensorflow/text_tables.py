"""Parsing the text file that initializes a lookup table, with the semantics of `InitializeTableFromTextFile`."""

import numpy as np

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType
from batchconv.ir.types import I32, STRING, get_dtype_name
from gpu_kernels import HostArray

_WHOLE_LINE, _LINE_NUMBER = -2, -1


def split_lines(data: bytes, vocab_size: int) -> list[bytes]:
    """Return the first `vocab_size` lines of `data`, or all lines if `vocab_size` is -1.

    As in TensorFlow, one trailing carriage return is dropped, and a byte-order mark is part of the first line.
    """
    lines = [line.removesuffix(b"\r") for line in data.split(b"\n")]
    if not lines[-1]:
        lines.pop()
    if vocab_size > len(lines):
        raise DiagnosticError(f"vocab_size is {vocab_size}, but the table file has {len(lines)} lines")
    lines = lines[:vocab_size] if vocab_size >= 0 else lines
    if b"" in lines:
        raise DiagnosticError(f"line {lines.index(b'') + 1} of the table file is empty")
    return lines


def parse_column(lines: list[bytes], index: int, dtype: DType, delimiter: bytes, offset: int) -> HostArray:
    """Return column `index` of `lines`, where -1 selects the line number and -2 the whole line."""
    if len(delimiter) != 1:
        raise DiagnosticError(f"the delimiter must be one byte, but is {delimiter!r}")
    if index < _WHOLE_LINE:
        raise DiagnosticError(f"a column index must be at least {_WHOLE_LINE}, but is {index}")
    try:
        if index == _LINE_NUMBER:
            return np.arange(offset, offset + len(lines)).astype(dtype)
        fields = lines if index == _WHOLE_LINE else [line.split(delimiter)[index] for line in lines]
        if dtype == STRING:
            return np.array(fields, dtype)
        with np.errstate(over="ignore"):  # TensorFlow parses an out-of-range float as infinity
            column = np.array([_parse_number(field, dtype) for field in fields], dtype)
    except (IndexError, ValueError, OverflowError) as error:
        raise DiagnosticError(
            f"column {index} of the table file is not {get_dtype_name(dtype)} on every line ({error})"
        ) from error
    # TensorFlow adds `offset` to line numbers and int32 fields, but not to int64 fields.
    return column + np.int64(offset).astype(I32) if dtype == I32 else column


def _parse_number(field: bytes, dtype: DType) -> int | float:
    if b"_" in field:  # only Python accepts digit separators
        raise ValueError(f"invalid number {field!r}")
    if dtype.kind in "iu":
        return int(field)
    return float.fromhex(field.decode()) if b"0x" in field.lower() else float(field)
