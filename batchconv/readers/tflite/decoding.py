"""Decodes an operator's code and options to the equivalent op.

Each op's `options_table` gives its fields. The decoded op is accepted only if it encodes to the options in the file.
"""

import dataclasses
import struct
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from batchconv.ir import Builtin, DType, Op
from batchconv.ops.registry import OPS
from batchconv.readers.tflite.file import BYTE, File, Operator, get_enum_names
from batchconv.readers.tflite.tables import create_corruption_error
from batchconv.readers.tflite.tensors import DTYPES

_UNIONS = ((3, get_enum_names(schema.BuiltinOptions)), (11, get_enum_names(schema.BuiltinOptions2)))  # with their slots
_TYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}
_REDUNDANT_TABLES = ("CastOptions", "ReshapeOptions")  # these duplicate the operands and the result type
DECODABLE_OPS = {op.name: op for op in OPS if op.decodable and op.pure and hasattr(schema.BuiltinOperator, op.name)}


def read_builtin(file: File, operator: Operator) -> Builtin:
    """Return the code and options of `operator` as stored in `file`."""
    row, code = operator.table, operator.code
    if code.custom:
        return Builtin(
            code.name, custom_options=file.copy(*(file.locate_appended_data(row, 9) or row.locate_vector(5)))
        )
    for slot, tables in _UNIONS:
        if (kind := row.read_number(slot, BYTE)) and (table := row.read_table(slot + 1)) is not None:
            if kind not in tables:
                raise create_corruption_error(f"{code.name} has the unknown options type {kind}")
            try:
                options = getattr(schema, tables[kind] + "T").InitFromBuf(file.bytes.data, table.position)
            except (struct.error, ValueError, TypeError, IndexError, OverflowError):
                raise create_corruption_error(f"the {tables[kind]} table of {code.name} cannot be decoded") from None
            file.bytes.record_read(sum(len(value) for value in vars(options).values() if hasattr(value, "__len__")))
            fields = {key: v.copy() if isinstance(v, np.ndarray) else v for key, v in vars(options).items()}
            return Builtin(code.name, tables[kind], fields)
    return Builtin(code.name)


def decode(builtin: Builtin, result_dtype: DType) -> Op | None:
    """Return the op for `builtin`, or None if no op represents its code and all of its options."""
    definition = DECODABLE_OPS.get(builtin.code)
    if definition is None or builtin.custom_options is not None:
        return None
    table = definition.options_table
    is_ignorable = not table.name and (not builtin.fields or builtin.table in _REDUNDANT_TABLES)
    if builtin.table not in ("", table.name) and not is_ignorable:
        return None
    options = _normalize_options(table.name, builtin.fields)
    try:
        fields = table.decode_fields(options, result_dtype, DTYPES)
    except KeyError:
        return None
    if any(isinstance(value, int) and value < 0 for value in fields.values()):
        return None
    op = _create_op(definition, fields)
    return op if _normalize_options(table.name, table.encode_fields(op)) == options else None


def _create_op(definition: Op | type[Op], fields: Mapping[str, Any]) -> Op:
    if isinstance(definition, type):
        return definition(**fields)
    if all(getattr(definition, name) == value for name, value in fields.items()):
        return definition  # predefined ops are also compared by identity
    return dataclasses.replace(definition, **fields)  # type: ignore[type-var]


def _normalize_options(table_name: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return every field of the table in a comparable form, with defaults for the fields that `values` lacks."""
    if not table_name:
        return {}
    return _get_defaults(table_name) | {key: _normalize_value(value) for key, value in values.items()}


def _normalize_value(value: Any) -> Any:
    if isinstance(value, np.dtype):
        return _TYPE_CODES.get(value)
    return tuple(np.asarray(value).tolist()) if isinstance(value, np.ndarray | list) else value


@cache
def _get_defaults(table_name: str) -> dict[str, Any]:
    return dict(vars(getattr(schema, table_name + "T")()))
