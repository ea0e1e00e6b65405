"""Lookup tables. Their contents are computed at conversion time and are immutable."""

from typing import TYPE_CHECKING, Any

import numpy as np

from batchconv.builder import Builder
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.types import I64, STRING
from batchconv.ops.common import require_ranked
from batchconv.ops.elementwise import EQUAL, LESS_EQUAL
from batchconv.ops.shape import Fill
from batchconv.ops.state import HashtableFind
from batchconv.readers.tensorflow.body import SourceNode
from batchconv.readers.tensorflow.registry import get_attribute, handler
from batchconv.readers.tensorflow.resources import Contents, evaluate_initializer
from batchconv.readers.tensorflow.text_tables import parse_column, split_lines
from batchconv.readers.tensorflow.values import Failed, FailedDependencyError, Table
from gpu_kernels import HostArray

if TYPE_CHECKING:
    from batchconv.readers.tensorflow.graph_importer import GraphImporter


@handler("HashTable", "HashTableV2")
@handler("MutableHashTable", "MutableHashTableV2")
def table(walker: "GraphImporter", statement: SourceNode, operands: list[Any]) -> Any:
    name, node = walker.program.resource_names.resolve_name(statement, walker.call_stack), statement.definition
    return Table(
        name, get_attribute(node, "key_dtype"), get_attribute(node, "value_dtype"), node.op.startswith("Mutable")
    )


@handler("InitializeTable", "InitializeTableV2", "LookupTableImport", "LookupTableImportV2")
@handler("InitializeTableFromTextFile", "InitializeTableFromTextFileV2")
def initialize(walker: "GraphImporter", statement: SourceNode, operands: list[Any]) -> Any:
    from_file = "TextFile" in statement.origin.op
    target, tables = _get_table_operand(operands, 2 if from_file else 3), walker.resources.tables
    if statement.origin.op.startswith("LookupTableImport") and target.mutable:
        raise DiagnosticError(
            f"importing into the mutable table {target.name!r} is not supported: LiteRT's tables cannot change"
        )
    if not isinstance(tables.get(target), Contents):
        try:
            arrays = [evaluate_initializer(walker.read_tensor(operand)) for operand in operands[1:]]
            columns = _from_file(walker, arrays[0], target, statement) if from_file else arrays
            tables[target] = _build_contents(target, *columns)
        except DiagnosticError as error:
            tables[target] = Failed(error.to_problem(statement.origin))
        except FailedDependencyError as blocked:
            tables[target] = blocked.failed
    return []


@handler("LookupTableSize", "LookupTableSizeV2")
def size(walker: "GraphImporter", statement: SourceNode, operands: list[Any]) -> Any:
    return walker.b.const(len(walker.resources.get_table_contents(_get_table_operand(operands, 1)).keys), I64)


@handler("LookupTableFind", "LookupTableFindV2")
def find(walker: "GraphImporter", statement: SourceNode, operands: list[Any]) -> Any:
    b, source = walker.b, _get_table_operand(operands, 3)
    queries, default = walker.read_tensor(operands[1]), walker.read_tensor(operands[2])
    keys, values = walker.resources.get_table_contents(source)
    require_ranked(queries)
    if default.rank or queries.dtype != keys.dtype or default.dtype != values.dtype:
        raise DiagnosticError(
            f"expected {keys.dtype} keys and a scalar {values.dtype} default; got keys {queries.type} and default "
            f"{default.type}"
        )
    if queries.is_constant and default.is_constant:
        mapping = dict(zip(keys.tolist(), values.tolist()))
        results = [mapping.get(key, default.scalar) for key in evaluate_initializer(queries).ravel().tolist()]
        return b.reshape(b.const(results, values.dtype), b.get_dims(queries))
    if not len(keys):
        return b.emit(Fill(), b.shape_of(queries), default)
    if values.dtype == STRING and keys.dtype != STRING:
        handle = walker.resources.emit_hashtable(b, source, Contents(keys.astype(I64), values))
        return b.emit(HashtableFind(), handle, b.cast(queries, I64), default)
    if keys.dtype != STRING:
        return _emit_binary_search(b, keys, values, queries, default)
    if values.dtype == I64:
        return b.emit(
            HashtableFind(), walker.resources.emit_hashtable(b, source, Contents(keys, values)), queries, default
        )
    handle = walker.resources.emit_hashtable(b, source, Contents(keys, np.arange(len(keys), dtype=I64)))
    positions = b.emit(HashtableFind(), handle, queries, b.const(len(keys), I64))
    choices = b.concat([b.const(values), b.reshape(default, [1])])
    return b.reshape(b.gather(choices, b.reshape(positions, [-1])), b.get_dims(queries))


def _get_table_operand(operands: list[Any], count: int) -> Table:
    if len(operands) != count:
        raise DiagnosticError(f"expected {count} operands; got {len(operands)}")
    if isinstance(first := operands[0], Failed):
        raise FailedDependencyError(first)
    if not isinstance(first, Table):
        raise DiagnosticError("operand 0 is not a table")
    return first


def _emit_binary_search(b: Builder, keys: HostArray, values: HostArray, queries: Node, default: Node) -> Node:
    """Emit a binary search for `queries` in `keys`, since LiteRT has no table from numbers to numbers."""
    bits = (len(keys) - 1).bit_length()
    order = np.pad(np.argsort(keys), (0, (1 << bits) - len(keys)), mode="edge")
    sorted_keys, position = b.const(keys[order]), b.ints(0)
    for bit in reversed(range(bits)):
        candidate = b.add(position, 1 << bit)
        position = b.select(b.emit(LESS_EQUAL, b.gather(sorted_keys, candidate), queries), candidate, position)
    is_match = b.emit(EQUAL, b.gather(sorted_keys, position), queries)
    return b.select(is_match, b.gather(b.const(values[order]), position), default)


def _build_contents(target: Table, keys: HostArray, values: HostArray) -> Contents:
    if keys.shape != values.shape or (keys.dtype, values.dtype) != (target.key_dtype, target.value_dtype):
        raise DiagnosticError(
            f"keys and values must have the same shape and the table's dtypes ({target.key_dtype}, "
            f"{target.value_dtype}); got keys {keys.dtype}{list(keys.shape)} and values "
            f"{values.dtype}{list(values.shape)}"
        )
    mapping: dict[Any, Any] = {}
    for key, value in zip(keys.ravel().tolist(), values.ravel().tolist()):
        if mapping.setdefault(key, value) not in (value,):
            raise DiagnosticError(f"the key {key!r} has two different values: {mapping[key]!r} and {value!r}")
    return Contents(np.array(list(mapping), keys.dtype), np.array(list(mapping.values()), values.dtype))


def _from_file(walker: "GraphImporter", filename: HostArray, target: Table, statement: SourceNode) -> list[HostArray]:
    node = statement.definition
    lines = split_lines(_read_asset(walker, filename), get_attribute(node, "vocab_size", -1))
    delimiter = get_attribute(node, "delimiter", "\t").encode(errors="surrogateescape")
    return [
        parse_column(lines, get_attribute(node, key), dtype, delimiter, get_attribute(node, "offset", 0))
        for key, dtype in (("key_index", target.key_dtype), ("value_index", target.value_dtype))
    ]


def _read_asset(walker: "GraphImporter", filename: HostArray) -> bytes:
    if filename.size != 1 or filename.dtype != STRING or b"\0" in filename.item():
        raise DiagnosticError("the filename operand is not a path: expected one string without NUL bytes")
    directory, name = walker.program.directory, filename.item().decode(errors="surrogateescape")
    path = (directory / name).resolve()
    if not path.is_relative_to(directory.resolve()):
        raise DiagnosticError(f"the file {name!r} is outside the model's directory", "Save the file as an asset.")
    if not path.is_file():
        raise DiagnosticError(f"the file {name!r} is missing")
    walker.b.remarks.side_files[str(path)] = None
    data: bytes = path.read_bytes()
    return data
