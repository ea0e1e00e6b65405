"""The types and values of a file's tensors."""

import math
import struct

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, QuantizationParameters, SymbolicDim, TensorType, types
from batchconv.ir.types import F16, F32, I4, I8, I32, I64, STRING, U8, U16, get_dtype_name
from batchconv.readers.tflite.file import BYTE, INT, File, Tensor, get_checked_item, get_enum_names
from batchconv.readers.tflite.tables import Table, create_corruption_error
from gpu_kernels import HostArray

_TYPE_NAMES = get_enum_names(schema.TensorType)
_BY_NAME = {get_dtype_name(value).upper(): value for value in vars(types).values() if isinstance(value, np.dtype)}
DTYPES: dict[int, DType] = {code: _BY_NAME[name] for code, name in _TYPE_NAMES.items() if name in _BY_NAME}

_INDEX_DTYPES = {1: I32, 2: U16, 3: U8}  # the members of SparseIndexVector
_MAX_DENSE_ELEMENTS_PER_BYTE = 256  # elements for each byte of the file


def read_tensor_type(file: File, tensors: list[Tensor], tensor: Tensor) -> TensorType:
    """Return the type of `tensor`. Shape [] is unranked unless `has_rank` is set, which files before 2022 lack."""
    if (dtype := DTYPES.get(tensor.type)) is None:
        name = _TYPE_NAMES.get(tensor.type, tensor.type)
        raise DiagnosticError(f"tensor {tensor.name!r} has the unsupported type {name}")
    shape = tuple(SymbolicDim.create() if dim < 0 else dim for dim in tensor.dims)
    quant = None
    if tensor.quantization is not None and (dtype.kind in "iu" or dtype == I4):
        quant = _read_quantization(file, tensors, tensor, tensor.quantization)
    return TensorType(dtype, shape, quant, tensor.ranked)


def _read_quantization(
    file: File, tensors: list[Tensor], tensor: Tensor, table: Table
) -> QuantizationParameters | None:
    if kind := table.read_number(4, BYTE):
        if kind != schema.QuantizationDetails.BlockwiseQuantization or (details := table.read_table(5)) is None:
            raise DiagnosticError(f"tensor {tensor.name!r} has the unsupported quantization details type {kind}")
        return _read_blockwise_quantization(file, tensors, tensor, details)
    scales, zero_points = table.read_array(2, F32), table.read_array(3, I64)
    if not scales.size or (DTYPES[tensor.type] in (I32, I64) and not scales.any()):
        return None
    axis = table.read_number(6, INT) if scales.size > 1 and len(tensor.shape) > 1 else 0
    matches_shape = scales.size == 1 or (axis >= 0 and tensor.shape[axis : axis + 1] == (scales.size,))
    if not matches_shape or zero_points.size not in (1, scales.size) or not (np.isfinite(scales) & (scales >= 0)).all():
        raise create_corruption_error(
            f"tensor {tensor.name!r} of shape {list(tensor.shape)} has invalid quantization parameters: {scales.size} "
            f"scales and {zero_points.size} zero points on axis {axis}"
        )
    if not -(2**31) <= zero_points.min() <= zero_points.max() < 2**31:
        raise create_corruption_error(f"tensor {tensor.name!r} has a zero point outside the int32 range")
    low, high = table.read_array(0, F32), table.read_array(1, F32)
    value_range = (low.item(), high.item()) if low.size == high.size == 1 else None
    return QuantizationParameters(
        tuple(scales.tolist()), tuple(np.broadcast_to(zero_points, scales.shape).tolist()), axis, range=value_range
    )


def _read_blockwise_quantization(
    file: File, tensors: list[Tensor], tensor: Tensor, details: Table
) -> QuantizationParameters:
    scale_tensor, size = get_checked_item(tensors, details.read_number(0, INT), "tensor"), details.read_number(2, INT)
    scales = (
        read_tensor_value(file, scale_tensor)
        if DTYPES.get(scale_tensor.type) == F16 and details.read_number(1, INT) < 0
        else None
    )
    if scales is None or size < 1 or not tensor.shape or tensor.shape[-1] % size:
        raise DiagnosticError(f"tensor {tensor.name!r} has unsupported blockwise quantization, with block size {size}")
    if scales.size * size != math.prod(tensor.shape) or not scales.size:
        raise create_corruption_error(
            f"tensor {tensor.name!r} of shape {list(tensor.shape)} has {scales.size} scales for block size {size}"
        )
    return QuantizationParameters((), (), block_size=size, block_scales=scales.reshape(*tensor.shape[:-1], -1))


def read_tensor_value(file: File, tensor: Tensor) -> HostArray | None:
    """Return the constant data of `tensor`, as a view of the file if NumPy supports its layout."""
    start, size = file.locate_buffer(tensor.buffer)
    if not size:
        return None
    dtype, shape = DTYPES[tensor.type], tensor.shape
    if dtype.names or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**48:
        raise create_corruption_error(f"tensor {tensor.name!r} has a dtype or shape that is invalid for a constant")
    count = math.prod(shape)
    if dtype == STRING:
        return _decode_strings(file.copy(start, size), count, tensor.name).reshape(shape)
    if tensor.sparsity is not None and dtype != I4:
        return _expand_sparse(
            file.bytes.data.get_array_view(start, (size // dtype.itemsize,), dtype), tensor, tensor.sparsity
        )
    if size < (required_bytes := (count + 1) // 2 if dtype == I4 else count * dtype.itemsize):
        raise create_corruption_error(
            f"tensor {tensor.name!r} requires {required_bytes} bytes, but its buffer has {size}"
        )
    if dtype == I4:
        file.bytes.record_read(required_bytes)
        packed = file.bytes.data.get_array_view(start, (required_bytes,), I8)
        return np.stack([packed << 4 >> 4, packed >> 4], -1).ravel()[:count].astype(I4).reshape(shape)
    return file.bytes.data.get_array_view(start, shape, dtype)


def _decode_strings(data: bytes, count: int, name: str) -> HostArray:
    if len(data) >= 4 * (count + 2):
        stored_count, *offsets = struct.unpack_from(f"<{count + 2}I", data)
        if stored_count == count and offsets == sorted(offsets) and offsets[-1] <= len(data):
            strings = np.empty(count, STRING)
            strings[:] = [data[start:stop] for start, stop in zip(offsets, offsets[1:])]  # noqa: RUF007
            return strings
    raise create_corruption_error(f"tensor {name!r} has an invalid offset table for {count} strings")


def _expand_sparse(values: HostArray, tensor: Tensor, sparsity: Table) -> HostArray:
    """Expand the sparse `values`. Each level of `sparsity` is an axis or a block axis, either dense or CSR."""
    shape, order, blocked, levels = tensor.shape, sparsity.read_ints(0), sparsity.read_ints(1), sparsity.read_tables(2)
    rank, layout_error = (
        len(shape),
        create_corruption_error(f"the sparsity parameters of tensor {tensor.name!r} are invalid"),
    )
    sparsity.bytes.record_read(math.prod(shape) * 8 // _MAX_DENSE_ELEMENTS_PER_BYTE)
    if sorted(order) != list(range(rank + len(blocked))) or len(levels) != len(order) or not math.prod(shape):
        raise layout_error
    lengths = [*shape, *(levels[order.index(rank + block)].read_number(1, INT) for block in range(len(blocked)))]
    strides = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for axis, length in zip(blocked, lengths[rank:]):
        if not 0 <= axis < rank or length < 1 or lengths[axis] % length:
            raise layout_error
        strides.append(strides[axis])
        lengths[axis], strides[axis] = lengths[axis] // length, strides[axis] * length
    positions = np.zeros(1, I64)
    for axis, level in zip(order, levels):
        if level.read_number(0, BYTE) == schema.DimensionType.DENSE:
            sparsity.bytes.record_read(positions.size * lengths[axis] // 2)
            positions = (positions[:, None] + np.arange(lengths[axis]) * strides[axis]).ravel()
            continue
        segments, indices = _read_index_vector(level, 2), _read_index_vector(level, 4)
        counts = np.diff(segments)
        if counts.size != positions.size or counts.min(initial=0) < 0 or counts.sum() != indices.size:
            raise layout_error
        if not ((indices >= 0) & (indices < lengths[axis])).all():
            raise layout_error
        positions = np.repeat(positions, counts) + indices * strides[axis]
    if positions.size > values.size:
        raise layout_error
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[positions] = values[: positions.size]
    return dense.reshape(shape)


def _read_index_vector(level: Table, slot: int) -> HostArray:
    dtype, table = _INDEX_DTYPES.get(level.read_number(slot, BYTE)), level.read_table(slot + 1)
    return np.zeros(0, I64) if dtype is None or table is None else table.read_array(0, dtype).astype(I64)
