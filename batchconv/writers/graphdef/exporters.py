"""Exporters from IR ops to TensorFlow ops. An op without an exporter is rejected."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.dims import is_static
from batchconv.ir.types import F32, I32
from batchconv.ops.blocks import BatchToSpace, DepthToSpace, SpaceToBatch, SpaceToDepth
from batchconv.ops.complex import COMPLEX_ABS, IMAG, REAL, Rfft2D
from batchconv.ops.concatenation import Concat, MirrorPad, OneHot, Pack, Pad, PadWith, Tile
from batchconv.ops.control import Copy
from batchconv.ops.convolution import AveragePool2D, Conv2D, Conv3D, DepthwiseConv2D, L2Pool2D, MaxPool2D
from batchconv.ops.elementwise import (
    ABS,
    ADD,
    ATAN2,
    BITWISE_XOR,
    CEIL,
    COS,
    DIV,
    ELU,
    EQUAL,
    ERF,
    ERFC,
    EXP,
    FLOOR,
    FLOOR_DIV,
    FLOOR_MOD,
    GREATER,
    GREATER_EQUAL,
    HARD_SWISH,
    LESS,
    LESS_EQUAL,
    LOG,
    LOGICAL_AND,
    LOGICAL_NOT,
    LOGICAL_OR,
    LOGISTIC,
    MAXIMUM,
    MINIMUM,
    MUL,
    NEG,
    NOT_EQUAL,
    POW,
    PRELU,
    RELU,
    RELU6,
    RELU_0_TO_1,
    RELU_N1_TO_1,
    RIGHT_SHIFT,
    ROUND,
    RSQRT,
    SIGN,
    SIN,
    SQRT,
    SQUARE,
    SQUARED_DIFFERENCE,
    SUB,
    TANH,
    Activated,
    Cast,
    Gelu,
    LeakyRelu,
    Select,
)
from batchconv.ops.indexing import DynamicUpdateSlice, GatherNd, ScatterNd, SparseToDense, Unique, Where
from batchconv.ops.linear import (
    BatchMatMul,
    FullyConnected,
    L2Normalization,
    LocalResponseNormalization,
    LogSoftmax,
    Softmax,
)
from batchconv.ops.opaque import get_display_name
from batchconv.ops.quantization import Dequantize, FakeQuant
from batchconv.ops.reduce import (
    MEAN,
    REDUCE_ALL,
    REDUCE_ANY,
    REDUCE_MAX,
    REDUCE_MIN,
    REDUCE_PROD,
    SUM,
    ArgMax,
    ArgMin,
    TopK,
)
from batchconv.ops.resize import ResizeBilinear, ResizeNearestNeighbor
from batchconv.ops.segments import SEGMENT_MAX, SEGMENT_MIN, SEGMENT_PROD, SEGMENT_SUM, Bucketize
from batchconv.ops.sequence import Cumsum, Reverse, ReverseSequence
from batchconv.ops.shape import Bitcast, BroadcastTo, ExpandDims, Fill, Range, Reshape, ShapeOf, Squeeze, Transpose
from batchconv.ops.slicing import Gather, Slice, Split, SplitV, StridedSlice, Unpack
from batchconv.ops.transposed import Conv3DTranspose, TransposeConv
from batchconv.writers.graphdef.nodes import NodeWriter, Operand, Tensor

Exporter = Callable[[NodeWriter, Any, Node], Tensor]  # receives the op as `Any`, so that its fields need no casts

_RESULT_DTYPE, _OPERAND_COUNT = "the result's dtype", "the number of operands"


def _create_exporter(name: str, /, **attributes: int | str) -> Exporter:
    """Return an exporter that emits the TensorFlow op `name` on the node's operands.

    Each value of `attributes` is an operand index, for that operand's dtype, or a field name, for that field's value.
    """

    def export(writer: NodeWriter, op: Any, node: Node) -> Tensor:
        node_properties = {_RESULT_DTYPE: node.dtype, _OPERAND_COUNT: len(node.inputs)}
        values: dict[str, Any] = {
            key: node.inputs[source].dtype
            if isinstance(source, int)
            else node_properties[source]
            if source in node_properties
            else getattr(op, source)
            for key, source in attributes.items()
        }
        return writer.add(name, node.dtype, node.inputs, **values)

    return export


def _to_camel_case(name: str) -> str:
    return name.title().replace("_", "")


_SAME_NAME_OPS = (
    *(ABS, CEIL, COS, ELU, ERF, ERFC, EXP, FLOOR, LOG, NEG, RELU, RELU6, ROUND, RSQRT, SIGN, SIN, SQRT, SQUARE, TANH),
    *(SUB, MUL, DIV, ATAN2, FLOOR_DIV, FLOOR_MOD, MAXIMUM, MINIMUM, POW, SQUARED_DIFFERENCE),
    *(BITWISE_XOR, RIGHT_SHIFT, EQUAL, NOT_EQUAL, LESS, LESS_EQUAL, GREATER, GREATER_EQUAL),
    *(Reshape, Where, LogSoftmax),
)
_REDUCTIONS = {
    SUM.name: "Sum",
    MEAN.name: "Mean",
    REDUCE_PROD.name: "Prod",
    REDUCE_MAX.name: "Max",
    REDUCE_MIN.name: "Min",
}
_RESIZE: dict[str, int | str] = {"T": 0, "align_corners": "align_corners", "half_pixel_centers": "half_pixel_centers"}
_MASKS = {"begin_mask": "begin_mask", "end_mask": "end_mask", "shrink_axis_mask": "shrink_mask"}

EXPORTERS: dict[str, Exporter] = {
    **{op.name: _create_exporter(_to_camel_case(op.name), T=0) for op in _SAME_NAME_OPS},
    **{name: _create_exporter(_to_camel_case(name)) for name in (LOGICAL_AND.name, LOGICAL_OR.name, LOGICAL_NOT.name)},
    **{name: _create_exporter(tf_name, T=0, keep_dims="keep_dims") for name, tf_name in _REDUCTIONS.items()},
    **{
        name: _create_exporter(_to_camel_case(name), T=0, Tidx=1, output_type=_RESULT_DTYPE)
        for name in (ArgMax.name, ArgMin.name)
    },
    **{
        name: _create_exporter(_to_camel_case(name), T=0, Tout=_RESULT_DTYPE)
        for name in (REAL.name, IMAG.name, COMPLEX_ABS.name)
    },
    **{
        name: _create_exporter(_to_camel_case(name), T=0, block_size="block")
        for name in (SpaceToDepth.name, DepthToSpace.name)
    },
    **{
        name: _create_exporter(_to_camel_case(name), **_RESIZE)
        for name in (ResizeBilinear.name, ResizeNearestNeighbor.name)
    },
    **{
        op.name: _create_exporter(_to_camel_case(op.name), T=0, Tindices=1, Tnumsegments=2)
        for op in (SEGMENT_SUM, SEGMENT_PROD, SEGMENT_MAX, SEGMENT_MIN)
    },
    ADD.name: _create_exporter("AddV2", T=0),
    BatchMatMul.name: _create_exporter("BatchMatMulV2", T=0, adj_x="transpose_x", adj_y="transpose_y"),
    BatchToSpace.name: _create_exporter("BatchToSpaceND", T=0, Tblock_shape=1, Tcrops=2),
    Bitcast.name: _create_exporter("Bitcast", T=0, type=_RESULT_DTYPE),
    BroadcastTo.name: _create_exporter("BroadcastTo", T=0, Tidx=1),
    Bucketize.name: _create_exporter("Bucketize", T=0, boundaries="boundaries"),
    Cast.name: _create_exporter("Cast", SrcT=0, DstT=_RESULT_DTYPE),
    Copy.name: _create_exporter("Reshape", T=0),
    Cumsum.name: _create_exporter("Cumsum", T=0, Tidx=1, exclusive="exclusive", reverse="reverse"),
    Dequantize.name: _create_exporter("Cast", SrcT=0, DstT=_RESULT_DTYPE),  # of float16: quantized tensors are rejected
    ExpandDims.name: _create_exporter("ExpandDims", T=0, Tdim=1),
    Fill.name: _create_exporter("Fill", T=1, index_type=0),
    GatherNd.name: _create_exporter("GatherNd", Tparams=0, Tindices=1),
    LOGISTIC.name: _create_exporter("Sigmoid", T=0),
    OneHot.name: _create_exporter("OneHot", T=2, TI=0, axis="axis"),
    Pack.name: _create_exporter("Pack", T=0, N=_OPERAND_COUNT, axis="axis"),
    Pad.name: _create_exporter("Pad", T=0, Tpaddings=1),
    PadWith.name: _create_exporter("PadV2", T=0, Tpaddings=1),
    Range.name: _create_exporter("Range", Tidx=0),
    REDUCE_ALL.name: _create_exporter("All", keep_dims="keep_dims"),
    REDUCE_ANY.name: _create_exporter("Any", keep_dims="keep_dims"),
    ReverseSequence.name: _create_exporter(
        "ReverseSequence", T=0, Tlen=1, seq_dim="sequence_axis", batch_dim="batch_axis"
    ),
    Reverse.name: _create_exporter("ReverseV2", T=0, Tidx=1),
    Rfft2D.name: _create_exporter("RFFT2D", Treal=0, Tcomplex=_RESULT_DTYPE),
    ScatterNd.name: _create_exporter("ScatterNd", T=1, Tindices=0),
    Select.name: _create_exporter("SelectV2", T=1),
    ShapeOf.name: _create_exporter("Shape", T=0, out_type=_RESULT_DTYPE),
    Slice.name: _create_exporter("Slice", T=0, Index=1),
    SpaceToBatch.name: _create_exporter("SpaceToBatchND", T=0, Tblock_shape=1, Tpaddings=2),
    Split.name: _create_exporter("Split", T=1, num_split="count"),
    SplitV.name: _create_exporter("SplitV", T=0, Tlen=1, num_split="count"),
    Squeeze.name: _create_exporter("Squeeze", T=0, squeeze_dims="axes"),
    StridedSlice.name: _create_exporter("StridedSlice", T=0, Index=1, **_MASKS),
    Tile.name: _create_exporter("Tile", T=0, Tmultiples=1),
    TopK.name: _create_exporter("TopKV2", T=0),
    Transpose.name: _create_exporter("Transpose", T=0, Tperm=1),
    Unpack.name: _create_exporter("Unpack", T=0, num="count", axis="axis"),
    Unique.name: _create_exporter("Unique", T=0, out_idx="index_dtype"),
}


def export_node(writer: NodeWriter, node: Node) -> Tensor:
    op = node.op
    if op.name not in EXPORTERS:
        raise DiagnosticError(f"batchconv cannot write {get_display_name(op)} into a GraphDef")
    result = EXPORTERS[op.name](writer, op, node)
    if isinstance(op, Activated) and op.activation:
        return _CLAMPS[op.activation.name](writer, result)
    return result


def _register_exporter(*names: str) -> Callable[[Exporter], Exporter]:
    def register(exporter: Exporter) -> Exporter:
        EXPORTERS.update(dict.fromkeys(names, exporter))
        return exporter

    return register


def _apply_scalar(writer: NodeWriter, op: str, x: Node | Tensor, scalar: float) -> Tensor:
    return writer.apply(op, x, np.array(scalar, x.dtype))


_CLAMPS: Mapping[str, Callable[[NodeWriter, Node | Tensor], Tensor]] = {
    RELU.name: lambda writer, x: writer.apply("Relu", x),
    RELU6.name: lambda writer, x: writer.apply("Relu6", x),
    RELU_N1_TO_1.name: lambda writer, x: _apply_scalar(writer, "Minimum", _apply_scalar(writer, "Maximum", x, -1), 1),
    RELU_0_TO_1.name: lambda writer, x: _apply_scalar(writer, "Minimum", writer.apply("Relu", x), 1),
}


@_register_exporter(RELU_N1_TO_1.name, RELU_0_TO_1.name)
def _clamp(writer: NodeWriter, op: Any, node: Node) -> Tensor:
    return _CLAMPS[op.name](writer, node.inputs[0])


@_register_exporter(LeakyRelu.name)
def _leaky_relu(writer: NodeWriter, op: Any, node: Node) -> Tensor:
    return writer.apply("LeakyRelu", *node.inputs, alpha=float(op.alpha))


@_register_exporter(PRELU.name)
def _prelu(writer: NodeWriter, op: Any, node: Node) -> Tensor:
    x, alpha = node.inputs
    return writer.apply(
        "AddV2", writer.apply("Relu", x), writer.apply("Mul", _apply_scalar(writer, "Minimum", x, 0), alpha)
    )


@_register_exporter(HARD_SWISH.name)
def _hard_swish(writer: NodeWriter, op: Any, node: Node) -> Tensor:
    (x,) = node.inputs
    return _apply_scalar(
        writer, "Mul", writer.apply("Mul", x, writer.apply("Relu6", _apply_scalar(writer, "AddV2", x, 3))), 1 / 6
    )


@_register_exporter(Gelu.name)
def _gelu(writer: NodeWriter, op: Any, node: Node) -> Tensor:
    (x,) = node.inputs
    if op.approximate:
        inner = writer.apply("AddV2", x, _apply_scalar(writer, "Mul", _apply_scalar(writer, "Pow", x, 3), 0.044715))
        gate = _apply_scalar(
            writer, "AddV2", writer.apply("Tanh", _apply_scalar(writer, "Mul", inner, math.sqrt(2 / math.pi))), 1
        )
    else:
        gate = writer.apply("Erfc", _apply_scalar(writer, "Mul", x, -math.sqrt(0.5)))
    return writer.apply("Mul", _apply_scalar(writer, "Mul", x, 0.5), gate)


@_register_exporter(Softmax.name)
def _softmax(writer: NodeWriter, op: Any, node: Node) -> Tensor:
    (x,) = node.inputs
    return writer.apply("Softmax", x if op.beta == 1 else _apply_scalar(writer, "Mul", x, op.beta))


@_register_exporter(L2Normalization.name)
def _l2_normalization(writer: NodeWriter, op: Any, node: Node) -> Tensor:
    (x,) = node.inputs
    total = writer.apply("Sum", writer.apply("Square", x), np.array(-1, I32), keep_dims=True)
    return writer.apply("Mul", x, writer.apply("Rsqrt", _apply_scalar(writer, "Maximum", total, op.epsilon)))


@_register_exporter(LocalResponseNormalization.name)
def _local_response_normalization(writer: NodeWriter, op: Any, node: Node) -> Tensor:
    attributes = {name: float(getattr(op, name)) for name in ("bias", "alpha", "beta")}
    return writer.apply("LRN", *node.inputs, depth_radius=op.radius, **attributes)


@_register_exporter(FakeQuant.name)
def _fake_quant(writer: NodeWriter, op: Any, node: Node) -> Tensor:
    (x,) = node.inputs
    if op.range is not None and not op.per_channel and not op.half_to_even:
        bounds: dict[str, Any] = {"min": float(op.range[0]), "max": float(op.range[1])}
        return writer.add(
            "FakeQuantWithMinMaxArgs", F32, [x], num_bits=op.bits, narrow_range=bool(op.narrow_range), **bounds
        )
    scales, lowest, highest = op.get_parameter_arrays(np, x.rank)
    levels = writer.apply("Minimum", writer.apply("Maximum", writer.apply("Div", x, scales), lowest), highest)
    rounded = (
        writer.apply("Round", levels)
        if op.half_to_even
        else writer.apply("Floor", _apply_scalar(writer, "AddV2", levels, 0.5))
    )
    return writer.apply("Mul", rounded, scales)


@_register_exporter(Concat.name)
def _concatenation(writer: NodeWriter, op: Any, node: Node) -> Tensor:
    return writer.apply("ConcatV2", *node.inputs, np.array(op.axis, I32), N=len(node.inputs))


@_register_exporter(Gather.name)
def _gather(writer: NodeWriter, op: Any, node: Node) -> Tensor:
    x, indices = node.inputs
    dtypes: dict[str, Any] = {"Tparams": x.dtype, "Tindices": indices.dtype, "Taxis": I32}
    return writer.add("GatherV2", x.dtype, [x, indices, np.array(op.axis, I32)], batch_dims=op.batch_dims, **dtypes)


@_register_exporter(MirrorPad.name)
def _mirror_pad(writer: NodeWriter, op: Any, node: Node) -> Tensor:
    mode = "SYMMETRIC" if op.symmetric else "REFLECT"
    return writer.apply("MirrorPad", *node.inputs, Tpaddings=node.inputs[1].dtype, mode=mode)


@_register_exporter(SparseToDense.name)
def _sparse_to_dense(writer: NodeWriter, op: Any, node: Node) -> Tensor:
    indices, shape, *values = node.inputs
    index = indices.dtype
    operands: list[Operand] = [indices, writer.add("Cast", index, [shape], SrcT=shape.dtype, DstT=index), *values]
    return writer.add("SparseToDense", node.dtype, operands, T=node.dtype, Tindices=index, validate_indices=False)


@_register_exporter(DynamicUpdateSlice.name)
def _dynamic_update_slice(writer: NodeWriter, op: Any, node: Node) -> Tensor:
    x, update, start = node.inputs
    x_shape, update_shape = (
        writer.add("Shape", start.dtype, [y], T=y.dtype, out_type=start.dtype) for y in (x, update)
    )
    begin = writer.apply(
        "Minimum", _apply_scalar(writer, "Maximum", start, 0), writer.apply("Sub", x_shape, update_shape)
    )
    bounds = begin, writer.apply("AddV2", begin, update_shape), np.ones(x.rank, start.dtype)
    return writer.apply("TensorStridedSliceUpdate", x, *bounds, update, Index=start.dtype)


@_register_exporter(FullyConnected.name)
def _fully_connected(writer: NodeWriter, op: Any, node: Node) -> Tensor:
    x, weights, bias = node.inputs
    matrix = writer.transpose(weights, 1, 0)
    if op.keep_dims and x.rank > 2:
        return _add_bias(writer, writer.apply("BatchMatMulV2", x, matrix), bias)
    rows = x if x.rank == 2 and x.shape[1] == weights.shape[1] else writer.reshape(x, -1, _get_static_shape(weights)[1])
    product = _add_bias(writer, writer.apply("MatMul", rows, matrix), bias)
    return product if node.rank == 2 else writer.get_tensor(writer.reshape(product, -1))


def _add_bias(writer: NodeWriter, x: Tensor, bias: Node) -> Tensor:
    return x if (value := bias.value) is not None and not value.any() else writer.apply("BiasAdd", x, bias)


def _get_static_shape(weights: Node) -> tuple[int, ...]:
    if not is_static(shape := weights.shape):
        raise DiagnosticError(f"weights must have a static shape; got {weights.type}")
    return shape


def _get_window_attributes(op: Any) -> dict[str, Any]:
    return {"strides": [1, *op.strides, 1], "padding": op.padding.name}


def _dilate_filters(filters: Operand, op: Any) -> Operand:
    """Return `filters` with zeros inserted for `op.dilations`, which several TensorFlow CPU kernels do not support."""
    if set(op.dilations) == {1}:
        return filters
    if not isinstance(filters, np.ndarray):
        raise DiagnosticError(f"a GraphDef convolution with dilations {op.dilations} requires a constant filter")
    lengths = [(length - 1) * step + 1 for length, step in zip(filters.shape, op.dilations)]
    dilated = np.zeros((*lengths, *filters.shape[-2:]), filters.dtype)
    dilated[tuple(slice(None, None, step) for step in op.dilations)] = filters
    return dilated


@_register_exporter(Conv2D.name)
def _conv_2d(writer: NodeWriter, op: Any, node: Node) -> Tensor:
    x, weights, bias = node.inputs
    filters = writer.transpose(weights, 1, 2, 3, 0)
    return _add_bias(
        writer, writer.apply("Conv2D", x, filters, dilations=[1, *op.dilations, 1], **_get_window_attributes(op)), bias
    )


@_register_exporter(DepthwiseConv2D.name)
def _depthwise_conv_2d(writer: NodeWriter, op: Any, node: Node) -> Tensor:
    x, weights, bias = node.inputs
    _, height, width, channels = _get_static_shape(weights)
    value = weights.value
    filters: Operand = weights if value is None else value
    if len(set(op.strides)) > 1:  # only the grouped convolution supports unequal strides
        filters = writer.reshape(filters, height, width, 1, channels)
        return _add_bias(
            writer, writer.apply("Conv2D", x, _dilate_filters(filters, op), **_get_window_attributes(op)), bias
        )
    filters = writer.reshape(filters, height, width, channels // op.multiplier, op.multiplier)
    return _add_bias(
        writer,
        writer.apply("DepthwiseConv2dNative", x, _dilate_filters(filters, op), **_get_window_attributes(op)),
        bias,
    )


@_register_exporter(Conv3D.name)
def _conv_3d(writer: NodeWriter, op: Any, node: Node) -> Tensor:
    x, weights, bias = node.inputs
    filters = _dilate_filters(weights if (value := weights.value) is None else value, op)
    return _add_bias(writer, writer.apply("Conv3D", x, filters, **_get_window_attributes(op)), bias)


@_register_exporter(TransposeConv.name)
def _transpose_conv(writer: NodeWriter, op: Any, node: Node) -> Tensor:
    shape, weights, x, bias = node.inputs
    operands = [shape, writer.transpose(weights, 1, 2, 0, 3), x]
    return _add_bias(
        writer, writer.add("Conv2DBackpropInput", x.dtype, operands, T=x.dtype, **_get_window_attributes(op)), bias
    )


@_register_exporter(Conv3DTranspose.name)
def _conv_3d_transpose(writer: NodeWriter, op: Any, node: Node) -> Tensor:
    shape, weights, x, bias = node.inputs
    operands = [shape, _dilate_filters(weights if (value := weights.value) is None else value, op), x]
    return _add_bias(
        writer, writer.add("Conv3DBackpropInputV2", x.dtype, operands, T=x.dtype, **_get_window_attributes(op)), bias
    )


@_register_exporter(MaxPool2D.name, AveragePool2D.name, L2Pool2D.name)
def _pool(writer: NodeWriter, op: Any, node: Node) -> Tensor:
    (x,) = node.inputs
    window = {"ksize": [1, *op.size, 1], **_get_window_attributes(op)}
    if op.name == L2Pool2D.name:
        return writer.apply("Sqrt", writer.apply("AvgPool", writer.apply("Square", x), **window))
    return writer.apply("MaxPool" if op.name == MaxPool2D.name else "AvgPool", x, **window)
