"""Ops that have no importer. On request they are written as custom or Flex operators."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchconv.builder import Builder
from batchconv.diagnostics import DiagnosticError, MissingOp
from batchconv.ir import Node
from batchconv.ir.types import I32, I64, get_dtype_name
from batchconv.ops.custom import ForeignOp, encode_flexbuffer_map
from batchconv.ops.detection import DetectionPostProcess
from batchconv.readers.tensorflow import messages_pb2 as pb
from batchconv.readers.tensorflow.foreign_outputs import TENSORFLOW_OPS, infer_foreign_outputs
from batchconv.readers.tensorflow.registry import IMPORTERS, decode_attribute, decode_importer_attributes

_BEAM_SEARCH, _BEAM_SEARCH_KERNEL = "CTCBeamSearchDecoder", "CTC_BEAM_SEARCH_DECODER"
_PYTHON_CALLBACK_OPS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
_SUBGRAPH_HINT = "Exclude the op with --inputs or --outputs"
# In the order of the schema's TensorType enum, whose values encode dtypes in a custom operator's options.
_TENSOR_TYPES: tuple[str, ...] = ("float32", "float16", "int32", "uint8", "int64", "string", "bool", "int16")
_TENSOR_TYPES += ("complex64", "int8", "float64", "complex128", "uint64", "resource", "variant", "uint32")
_TENSOR_TYPES += ("uint16", "int4", "bfloat16")


class NamedResults(list[list[Node]]):
    """An op's outputs, with the names by which a function refers to them."""

    def __init__(self, outputs: list[list[Node]], names: Sequence[str]) -> None:
        super().__init__(outputs)
        self.names = tuple(names)


def import_unsupported(b: Builder, definition: pb.NodeDef, operands: list[Any], op_def: pb.OpDef | None = None) -> Any:
    """Emit `definition` as a custom or Flex operator if the options allow it. Only a SavedModel provides `op_def`."""
    options, op = b.context.options, definition.op
    if op in _PYTHON_CALLBACK_OPS:
        raise DiagnosticError("the op calls Python code, which is not in the file", f"{_SUBGRAPH_HINT}.")
    if not options.allow_custom_ops and not options.allow_flex_ops:
        flag = "--allow-flex-ops" if op in TENSORFLOW_OPS and op != _BEAM_SEARCH else "--allow-custom-ops"
        hint = f"{_SUBGRAPH_HINT}, or pass {flag} if your application has a kernel for it."
        raise MissingOp("this op is not supported", hint)
    if not all(isinstance(operand, Node) for operand in operands):
        raise DiagnosticError("an operand is not a tensor, or could not be converted", f"{_SUBGRAPH_HINT}.")
    outputs = infer_foreign_outputs(definition, operands, op_def)
    types = [type for output in outputs for type in output.types]
    attributes = {key: definition.attr[key] for key in sorted(definition.attr) if not key.startswith("_")}
    if any(map(_has_source_reference, attributes.values())):
        raise DiagnosticError(
            "an attribute contains a function or a large tensor, which cannot be written", f"{_SUBGRAPH_HINT}."
        )
    written_types = types
    if options.allow_custom_ops and op == _BEAM_SEARCH:  # LiteRT's optional kernel returns int32, not int64
        settings = {"merge_repeated": True} | {
            key: _encode_option(key, value) for key, value in attributes.items() if key != "T"
        }
        name, encoded = _BEAM_SEARCH_KERNEL, encode_flexbuffer_map(settings)
        written_types = [type._replace(dtype=I32) if type.dtype == I64 else type for type in types]
    elif options.allow_flex_ops and (op in TENSORFLOW_OPS or not options.allow_custom_ops):
        node = pb.NodeDef(name=definition.name, op=op, attr=attributes)
        name, encoded = f"Flex{op}", _encode_string_vector([op.encode(), node.SerializeToString(deterministic=True)])
    else:
        name, encoded = (
            op,
            encode_flexbuffer_map({key: _encode_option(key, value) for key, value in attributes.items()}),
        )
    b.remarks.warn(f"{name} is not built into LiteRT: the application has to provide its kernel")
    results = b.emit_results(ForeignOp(name, encoded, tuple(written_types)), *operands)
    remaining = iter([b.cast(result, type.dtype) for result, type in zip(results, types)])
    grouped = [[next(remaining) for _ in output.types] for output in outputs]
    return results[0] if len(results) == 1 else NamedResults(grouped, [output.name for output in outputs])


def import_implemented(b: Builder, implements: pb.NameAttrList, arguments: Sequence[Any]) -> Any:
    """Emit the custom op that a function `_implements` if the function's body is only a stub, or else return None.

    The Object Detection API exports its detectors this way, with a body that returns zeros.
    """
    if implements.name != DetectionPostProcess.name or not all(isinstance(x, Node) for x in arguments):
        return None
    importer = IMPORTERS[implements.name]
    if len(arguments) not in importer.operands:
        raise DiagnosticError(f"{implements.name} cannot take {len(arguments)} operands")
    return importer.function(b, *arguments, **decode_importer_attributes(importer, pb.NodeDef(attr=implements.attr)))


def _has_source_reference(attribute: pb.AttrValue) -> bool:
    tensors = (attribute.tensor, *attribute.list.tensor)
    return attribute.HasField("func") or bool(attribute.list.func) or any(t.HasField("mapped") for t in tensors)


def _encode_option(key: str, attribute: pb.AttrValue) -> Any:
    def convert_value(value: Any) -> Any:
        if isinstance(value, tuple):
            return list(map(convert_value, value))
        if isinstance(value, np.dtype):
            return _TENSOR_TYPES.index(get_dtype_name(value))
        if isinstance(value, str) and (data := value.encode(errors="surrogateescape")).decode(errors="ignore") != value:
            return data  # a blob, since it is not text
        if isinstance(value, pb.TensorProto):
            raise DiagnosticError(f"attribute {key!r} is a tensor, which a custom operator's options cannot hold")
        return value

    return convert_value(decode_attribute(attribute))


def _encode_string_vector(strings: Sequence[bytes]) -> bytes:
    """Encode `strings` as a FlexBuffer vector with 4-byte widths. The library accepts only text as strings."""
    string_type, vector_type = 5 << 2 | 2, 10 << 2 | 2
    data, starts = bytearray(), []
    for string in strings:
        starts.append(len(data) + 4)
        data += struct.pack("<I", len(string)) + string + bytes(4 - len(string) % 4)
    data += struct.pack("<I", len(strings))
    vector = len(data)
    for start in starts:
        data += struct.pack("<I", len(data) - start)
    data += bytes([string_type] * len(strings)) + bytes(-len(strings) % 4)
    return bytes(data + struct.pack("<IBB", len(data) - vector, vector_type, 4))
