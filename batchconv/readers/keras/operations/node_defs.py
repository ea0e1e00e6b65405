"""Emits TensorFlow ops through the GraphDef reader's importers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from google.protobuf import json_format

from batchconv.builder import Builder
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.readers.keras.formulas import to_node
from batchconv.readers.keras.registry import Config, flatten_structure
from batchconv.readers.tensorflow import messages_pb2 as pb
from batchconv.readers.tensorflow.registry import IMPORTERS, decode_importer_attributes

# The JSON names of TensorFlow's DataType values, in enum order.
_DTYPES = (
    "INVALID FLOAT DOUBLE INT32 UINT8 INT16 INT8 STRING COMPLEX64 INT64 BOOL QINT8 QUINT8 QINT32 BFLOAT16 QINT16 "
    "QUINT16 UINT16 COMPLEX128 HALF RESOURCE VARIANT UINT32 UINT64"
)
_DTYPE_NUMBERS = {f"DT_{name}": number for number, name in enumerate(_DTYPES.split())}
_ARITHMETIC = (
    "Add",
    "Sub",
    "Mul",
    "Floor",
    "Pow",
    "Maximum",
    "Minimum",
    "Less",
    "Greater",
    "Equal",
    "NotEqual",
    "Pack",
)


def emit_tf_op(b: Builder, op: str, *operands: Any, **attributes: Any) -> Any:
    """Emit the TensorFlow op named `op`. Python numbers in `operands` become constants."""
    if op not in IMPORTERS:
        raise DiagnosticError(f"the required TensorFlow op {op} is not supported")
    if len(operands) not in (importer := IMPORTERS[op]).operands:
        raise DiagnosticError(f"{op} does not accept {len(operands)} operands")
    accepted_attributes = {name: value for name, value in attributes.items() if name in importer.attributes}
    return importer.function(b, *(to_node(b, operand) for operand in operands), **accepted_attributes)


def make_node_importer(config: Config) -> Callable[..., Any] | None:
    """Return the importer for a TensorFlowOpLayer, whose `config` has a JSON NodeDef and its constant operands."""
    if (op := config["node_def"]["op"]) not in IMPORTERS:
        return None
    stored = {name: _encode_dtype_names(value) for name, value in config["node_def"].get("attr", {}).items()}
    try:
        definition = json_format.ParseDict({"op": op, "attr": stored}, pb.NodeDef(), ignore_unknown_fields=True)
    except json_format.ParseError as error:
        raise DiagnosticError(f"node_def cannot be parsed: {error}") from error

    def apply(b: Builder, inputs: Any) -> Any:
        operands = flatten_structure(inputs)
        peer_dtype = operands[0].dtype
        for position, value in sorted((int(key), value) for key, value in (config.get("constants") or {}).items()):
            operands.insert(position, _create_constant(b, value, peer_dtype, op))
        return emit_tf_op(b, op, *operands, **decode_importer_attributes(IMPORTERS[op], definition))

    return apply


def _create_constant(b: Builder, value: Any, peer_dtype: np.dtype[Any], op: str) -> Node:
    """Convert `value` to a node. JSON records no bit width, so arithmetic ops use that of the dtype `peer_dtype`."""
    node = to_node(b, value, peer_dtype if np.asarray(value).dtype.kind == "f" else None)
    if node.dtype.kind == "i" and peer_dtype.kind in "iu" and op.startswith(_ARITHMETIC):
        return b.cast(node, peer_dtype)
    return node


def _encode_dtype_names(attribute: Config) -> Config:
    if "list" in attribute:
        return {"list": _encode_dtype_names(attribute["list"])}
    if isinstance(names := attribute.get("type"), list):
        return {"type": [_DTYPE_NUMBERS[name] for name in names]}
    return {"type": _DTYPE_NUMBERS[names]} if names else attribute
