"""Decoding TensorFlow dtypes, shapes and tensors, and the CheckValidShape pass for constants."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from batchconv.builder import Context, Pass
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, TensorType, types
from batchconv.ir.dims import has_size_overflow
from batchconv.readers.interface import parse_shape
from batchconv.readers.tensorflow import messages_pb2 as pb
from batchconv.readers.tensorflow.wire import ProtoFile
from gpu_kernels import HostArray

_MAX_IMPLIED_BYTES = 1 << 30  # total over the constants that a file declares without storing their elements
_MAX_UNCOUNTED_IMPLIED_BYTES = 1 << 20
_MAX_RANK = 32

# DataType enum value -> (dtype, repeated field of its values). Quantized dtypes map to their storage dtype.
_DTYPES: dict[int, tuple[DType, str]] = {
    pb.DT_FLOAT: (types.F32, "float_val"),
    pb.DT_DOUBLE: (types.F64, "double_val"),
    pb.DT_HALF: (types.F16, "half_val"),
    pb.DT_BFLOAT16: (types.BF16, "half_val"),
    pb.DT_INT8: (types.I8, "int_val"),
    pb.DT_INT16: (types.I16, "int_val"),
    pb.DT_INT32: (types.I32, "int_val"),
    pb.DT_INT64: (types.I64, "int64_val"),
    pb.DT_UINT8: (types.U8, "int_val"),
    pb.DT_UINT16: (types.U16, "int_val"),
    pb.DT_UINT32: (types.U32, "uint32_val"),
    pb.DT_UINT64: (types.U64, "uint64_val"),
    pb.DT_QINT8: (types.I8, "int_val"),
    pb.DT_QINT16: (types.I16, "int_val"),
    pb.DT_QINT32: (types.I32, "int_val"),
    pb.DT_QUINT8: (types.U8, "int_val"),
    pb.DT_QUINT16: (types.U16, "int_val"),
    pb.DT_BOOL: (types.BOOL, "bool_val"),
    pb.DT_STRING: (types.STRING, "string_val"),
    pb.DT_COMPLEX64: (types.C64, "scomplex_val"),
    pb.DT_COMPLEX128: (types.C128, "dcomplex_val"),
    pb.DT_RESOURCE: (types.RESOURCE, ""),
    pb.DT_VARIANT: (types.VARIANT, ""),
}


def decode_dtype(number: int) -> DType:
    if number % 100 not in _DTYPES:  # reference types add 100
        raise DiagnosticError(f"TensorFlow's dtype number {number} is not supported")
    return _DTYPES[number % 100][0]


def decode_dims(shape: pb.TensorShapeProto) -> tuple[int, ...] | None:
    """Return the dimensions of `shape`, with -1 for an unknown size, or None for an unknown rank."""
    return None if shape.unknown_rank else tuple([dim.size for dim in shape.dim])


def create_tensor_type(dtype: DType, dims: Sequence[int] | None) -> TensorType:
    return TensorType(dtype, (), ranked=False) if dims is None else TensorType(dtype, parse_shape(dims))


class ConstantMetadata(NamedTuple):
    """The metadata that a file declares for a constant."""

    dtype: DType
    dims: tuple[int, ...]
    stored_bytes: int | None  # None if the values are in a repeated field rather than raw bytes


def check_valid_shapes(constants: Sequence[ConstantMetadata], context: Context) -> list[DiagnosticError | None]:
    """CheckValidShape: return an error or None for each of `constants`, checked in one batch."""
    shapes = [constant.dims[:_MAX_RANK] for constant in constants]
    required = context.device.compute_buffer_sizes(shapes, [constant.dtype.itemsize for constant in constants])
    context.remarks.record_applied(Pass.CHECK_VALID_SHAPE, "constants checked", len(constants))
    return list(map(_check_shape, constants, required))


def _check_shape(constant: ConstantMetadata, required_bytes: float) -> DiagnosticError | None:
    dtype, dims, stored = constant
    if len(dims) > _MAX_RANK:
        return DiagnosticError(f"the constant has {len(dims)} dimensions, and the limit is {_MAX_RANK}")
    if 0 < required_bytes < 2**53 and stored in (required_bytes, None):
        return None
    type_text = f"{types.get_dtype_name(dtype)}{list(dims)}"
    if min(dims, default=0) < 0:
        return DiagnosticError(f"a constant needs a full shape, and {type_text} has a negative dimension")
    if not required_bytes < 2**53 or has_size_overflow(dims):
        return DiagnosticError(f"the size of {type_text} overflows")
    if stored is not None and stored != required_bytes:
        return DiagnosticError(f"{type_text} needs {required_bytes:.0f} bytes, and its buffer holds {stored}")
    return None


def _check_implied_size(tensor: pb.TensorProto, constant: ConstantMetadata, context: Context) -> DiagnosticError | None:
    dtype, dims, stored = constant
    if stored is not None or (size := math.prod(dims) * dtype.itemsize) <= _MAX_UNCOUNTED_IMPLIED_BYTES:
        return None
    if size <= 16 * len(key := tensor.SerializeToString()) or key in context.implicit_constant_sizes:
        return None
    if sum(context.implicit_constant_sizes.values()) + size > _MAX_IMPLIED_BYTES:
        type_text = f"{types.get_dtype_name(dtype)}{list(dims)}"
        return DiagnosticError(
            f"{type_text} is declared without storing its elements, and the limit for all such constants is 1 GiB"
        )
    context.implicit_constant_sizes[key] = size
    return None


def decode_tensors(
    tensors: Sequence[pb.TensorProto], file: ProtoFile, context: Context
) -> list[HostArray | DiagnosticError]:
    """Return an array or an error for each of `tensors`. A large array is a view of `file`."""
    results: dict[int, HostArray | DiagnosticError] = {}
    declared: dict[int, tuple[ConstantMetadata, bytes | None]] = {}
    for index, tensor in enumerate(tensors):
        try:
            dtype, dims = decode_dtype(tensor.dtype), decode_dims(tensor.tensor_shape)
            if dims is None:
                raise DiagnosticError("a constant needs a full shape, and its rank is unknown")
            if dtype.names:
                raise DiagnosticError(f"a constant of dtype {types.get_dtype_name(dtype)} cannot be read")
            content: bytes | None = tensor.tensor_content
            size = len(content or b"") or None
            if not content and tensor.HasField("mapped"):
                start, stop = file.get_bounds(tensor.mapped)
                content, size = None, stop - start
            if size and dtype.hasobject:
                raise DiagnosticError("strings packed into tensor_content are not supported")
            declared[index] = ConstantMetadata(dtype, dims, size), content
        except DiagnosticError as error:
            results[index] = error
    shape_errors = check_valid_shapes([constant for constant, _ in declared.values()], context)
    for (index, (constant, content)), shape_error in zip(declared.items(), shape_errors):
        dtype, dims, _ = constant
        if shape_error := shape_error or _check_implied_size(tensors[index], constant, context):
            results[index] = shape_error
        elif content is None:
            results[index] = file.mapping.get_array_view(tensors[index].mapped.start, dims, dtype)
        else:
            results[index] = (
                np.ndarray(dims, dtype, content) if content else _decode_repeated_field(tensors[index], dtype, dims)
            )
    return [results[index] for index in range(len(tensors))]


def _decode_repeated_field(tensor: pb.TensorProto, dtype: DType, dims: tuple[int, ...]) -> HostArray:
    """Decode the repeated field of `tensor`: pad with the last value (zeros if empty), or truncate to `dims`."""
    field = _DTYPES[tensor.dtype % 100][1]
    field_values = list(getattr(tensor, field))
    if field == "half_val":
        values = np.array(field_values, np.int32).astype(np.uint16).view(dtype)
    elif dtype.kind == "c":
        values = np.array(field_values[: len(field_values) // 2 * 2], np.finfo(dtype).dtype).view(dtype)
    else:
        values = np.array(field_values, np.int32).astype(dtype) if field == "int_val" else np.array(field_values, dtype)
    size = math.prod(dims)
    if len(values) >= size:
        return values[:size].reshape(dims)
    if len(values) <= 1:
        return np.broadcast_to(
            values if len(values) else np.array(b"" if dtype.hasobject else 0, dtype), dims or (1,)
        ).reshape(dims)
    return np.pad(values, (0, size - len(values)), mode="edge").reshape(dims)
