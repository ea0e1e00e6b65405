"""The operations of `keras.ops`, by class name. Each takes its operands, and then its configuration by keyword."""

import math
from typing import Any

import numpy as np

from batchconv.builder import Builder
from batchconv.decompositions.einsum import einsum
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.dims import normalize_axis
from batchconv.ir.types import BOOL, F32, F64, I8, I16, I32, U8, U16, U32
from batchconv.ops import elementwise as ops
from batchconv.ops import reduce
from batchconv.ops.narrowing import Narrow
from batchconv.readers.keras.activations import ACTIVATIONS
from batchconv.readers.keras.formulas import (
    cast_to_float,
    compute_moments,
    is_channels_first,
    normalize_l2,
    one_hot,
    promote_operands,
    promote_product_operands,
    resolve_axes,
    to_node,
)
from batchconv.readers.keras.images import resize_image
from batchconv.readers.keras.operations import arrays
from batchconv.readers.keras.operations.arrays import Function, parse_dtype
from batchconv.readers.keras.operations.node_defs import emit_tf_op
from batchconv.readers.keras.registry import to_list

# Keras's class names. The dictionaries map them to TensorFlow's op names.
_FLOAT_UNARY = "Ceil Cos Cosh Erf Erfc Exp Expm1 Floor Log Log1p Reciprocal Rsqrt Sin Sinh Sqrt Tan Tanh"
_FLOAT_RENAMED = {f"Arc{name}": f"A{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")}
_FLOAT_RENAMED |= {"Isnan": "IsNan", "Isinf": "IsInf", "Isfinite": "IsFinite"}
_UNARY = {"Abs": "Abs", "Absolute": "Abs", "Negative": "Neg", "Sign": "Sign", "Square": "Square"}
_UNARY |= {"Copy": "Identity", "StopGradient": "Identity"}
_BINARY = "Add Equal Greater GreaterEqual Less LessEqual LogicalAnd LogicalOr Maximum Minimum NotEqual"
_BINARY_RENAMED = {"Subtract": "Sub", "Multiply": "Mul", "Divide": "RealDiv", "TrueDivide": "RealDiv", "Power": "Pow"}
_BINARY_RENAMED |= {"FloorDivide": "FloorDiv", "Arctan2": "Atan2", "DivideNoNan": "DivNoNan"}
# These convert a Python float to float32, even if the other operand is float64.
_ROUNDS_PYTHON_FLOATS = {"Atan2", "Equal", "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual"}
# The dtypes of Keras's sums and products of narrow integers.
_ACCUMULATOR_DTYPES = {BOOL: I32, I8: I32, I16: I32, U8: U32, U16: U32}


def _make_binary(op: str) -> Function:
    def apply(b: Builder, x1: Any, x2: Any) -> Node:
        if op in _ROUNDS_PYTHON_FLOATS:
            x1, x2 = (to_node(b, x) if isinstance(x, float) else x for x in (x1, x2))
        return arrays.apply_binary(b, op, x1, x2)

    return apply


def _make_accumulation(op: reduce.Reduce) -> Function:
    def apply(b: Builder, x: Node, axis: Any = None, keepdims: bool = False) -> Node:
        wide = b.cast(x, I32) if x.dtype in _ACCUMULATOR_DTYPES else x  # int32 overflows with the same bits as uint32
        return b.cast(arrays.make_reduction(op)(b, wide, axis, keepdims), _ACCUMULATOR_DTYPES.get(x.dtype, x.dtype))

    return apply


def _make_min_max(op: reduce.Reduce, logical: reduce.Reduce) -> Function:
    return lambda b, x, axis=None, keepdims=False: arrays.make_reduction(logical if x.dtype == BOOL else op)(
        b, x, axis, keepdims
    )


def _matmul(b: Builder, x1: Any, x2: Any) -> Node:
    x, y = promote_product_operands(b, x1, x2)
    return arrays.matmul(b, x, y)


def _flatten_if_no_axis(b: Builder, x: Node, axis: int | None) -> tuple[Node, int]:
    return (b.reshape(x, [-1]), 0) if axis is None else (x, normalize_axis(axis, x.rank))


def _make_arg_reduction(op: str) -> Function:
    def apply(b: Builder, x: Node, axis: int | None = None, keepdims: bool = False) -> Node:
        index = emit_tf_op(b, op, *_flatten_if_no_axis(b, x, axis), output_type=I32)
        return b.expand_dims(index, *(resolve_axes(x, axis) if keepdims else ()))

    return apply


def _take(b: Builder, x: Any, indices: Any, axis: int | None = None) -> Node:
    x, axis = _flatten_if_no_axis(b, to_node(b, x), axis)
    return b.gather(x, b.binary(ops.FLOOR_MOD, b.cast(to_node(b, indices), I32), b.to_scalar(b.get_dim(x, axis))), axis)


def _swap_axes(b: Builder, x: Node, axis1: int, axis2: int) -> Node:
    order = list(range(x.rank))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return b.transpose(x, order)


def _move_axes(b: Builder, x: Node, source: Any, destination: Any) -> Node:
    moves = sorted(
        (target_axis % x.rank, axis % x.rank)
        for axis, target_axis in zip(to_list(source), to_list(destination), strict=True)
    )
    order = [axis for axis in range(x.rank) if axis not in dict(moves).values()]
    for target_axis, axis in moves:
        order.insert(target_axis, axis)
    return b.transpose(x, order)


def _tile(b: Builder, x: Node, repeats: Any) -> Any:
    counts = [1] * (x.rank - len(to_list(repeats))) + to_list(repeats)
    return emit_tf_op(b, "Tile", b.expand_dims(x, *range(len(counts) - x.rank)), counts)


def _split(b: Builder, x: Node, indices_or_sections: Any, axis: int = 0) -> Any:
    if isinstance(indices_or_sections, int):
        return arrays.split(b, x, indices_or_sections, axis)
    return arrays.split_at(b, x, list(map(int, indices_or_sections)), axis)


def _pad(b: Builder, x: Node, constant_values: Any = 0, *, pad_width: Any, mode: str = "constant") -> Any:
    pairs = [to_list(pair, 2) for pair in to_list(pad_width)]
    return arrays.pad(b, x, pairs * x.rank if len(pairs) == 1 else pairs, mode, constant_values or 0)


def _round(b: Builder, x: Node, decimals: int = 0) -> Any:
    if not decimals:
        return emit_tf_op(b, "Round", x)
    return b.div(b.emit(ops.ROUND, b.mul(x, 10.0**decimals)), 10.0**decimals)


def _normalize(b: Builder, x: Node, axis: Any = -1, order: int = 2, epsilon: float = 1e-7) -> Node:
    if order == 2:
        return normalize_l2(b, x, resolve_axes(x, axis), epsilon * epsilon)
    total = b.reduce(reduce.SUM, b.binary(ops.POW, b.emit(ops.ABS, x), order), resolve_axes(x, axis), keep_dims=True)
    return b.div(x, b.maximum(b.binary(ops.POW, total, 1 / order), epsilon))


def _moments(b: Builder, x: Node, axes: Any, keepdims: bool = False, synchronized: bool = False) -> list[Node]:
    return [
        y if keepdims else b.squeeze(y, *resolve_axes(x, axes)) for y in compute_moments(b, x, resolve_axes(x, axes))
    ]


def _one_hot(
    b: Builder, x: Node, num_classes: int, axis: int = -1, dtype: Any = "float32", sparse: bool = False
) -> Node:
    if sparse:
        raise DiagnosticError("LiteRT has no sparse tensors")
    return b.cast(one_hot(b, x, num_classes, axis), parse_dtype(dtype))


def _resize(b: Builder, x: Node, size: list[int], **settings: Any) -> Node:
    if (y := resize_image(b, x, size, **settings)).dtype == x.dtype:
        return y
    if x.dtype == F64:
        return b.cast(b.emit(Narrow(F32), y), F64)
    limits = np.iinfo(x.dtype)
    return b.cast(arrays.clip(b, b.emit(ops.ROUND, y), float(limits.min), float(limits.max)), x.dtype)


def _make_block_rearrangement(op: str) -> Function:
    return lambda b, x, block_size, data_format=None: b.apply_channels_last(
        x, is_channels_first(data_format), lambda x: emit_tf_op(b, op, x, block_size=block_size)
    )


def _dot(b: Builder, x1: Any, x2: Any) -> Node:
    x, y = promote_operands(b, to_node(b, x1), to_node(b, x2))  # as in Mod, a Python number widens narrow integers
    return arrays.tensordot(b, x, y, [-1, max(y.rank - 2, 0)]) if x.rank and y.rank else b.mul(x, y)


OPERATIONS: dict[str, Function] = {
    **{name.title().replace("_", ""): function for name, function in ACTIVATIONS.items()},
    **{name: arrays.make_unary(name) for name in _FLOAT_UNARY.split()},
    **{name: arrays.make_unary(op) for name, op in _FLOAT_RENAMED.items()},
    **{name: arrays.make_unary(op, floats=False) for name, op in _UNARY.items()},
    **{name: _make_binary(name) for name in _BINARY.split()},
    **{name: _make_binary(op) for name, op in _BINARY_RENAMED.items()},
    **dict.fromkeys(("Max", "Amax"), _make_min_max(reduce.REDUCE_MAX, reduce.REDUCE_ANY)),
    **dict.fromkeys(("Min", "Amin"), _make_min_max(reduce.REDUCE_MIN, reduce.REDUCE_ALL)),
    "All": arrays.make_reduction(reduce.REDUCE_ALL),
    "Any": arrays.make_reduction(reduce.REDUCE_ANY),
    "Argmax": _make_arg_reduction("ArgMax"),
    "Argmin": _make_arg_reduction("ArgMin"),
    "BroadcastTo": lambda b, x, shape: b.broadcast_to(x, shape),
    "Cast": lambda b, x, dtype: b.cast(x, parse_dtype(dtype)),
    "Clip": lambda b, x, x_min=-math.inf, x_max=math.inf: arrays.clip(b, x, x_min, x_max),
    "Concatenate": lambda b, xs, axis=0: b.concat(promote_operands(b, *xs), axis),
    "ConvertToTensor": lambda b, x, dtype=None: b.cast(x, parse_dtype(dtype)) if dtype else x,
    "Cumsum": lambda b, x, axis=None: emit_tf_op(
        b, "Cumsum", *_flatten_if_no_axis(b, b.cast(x, I32) if x.dtype == BOOL else x, axis)
    ),
    "DepthToSpace": _make_block_rearrangement("DepthToSpace"),
    "Dot": _dot,
    "Einsum": lambda b, *operands, subscripts: einsum(b, subscripts, *promote_product_operands(b, *operands)),
    "ExpandDims": lambda b, x, axis: b.expand_dims(x, *to_list(axis)),
    "Flip": lambda b, x, axis=None: b.reverse(x, *resolve_axes(x, axis)),
    "GetItem": arrays.get_item,
    "Log10": lambda b, x: b.mul(b.emit(ops.LOG, cast_to_float(b, x)), 1 / math.log(10)),
    "Log2": lambda b, x: b.mul(b.emit(ops.LOG, cast_to_float(b, x)), 1 / math.log(2)),
    "LogicalNot": lambda b, x: b.emit(ops.LOGICAL_NOT, b.cast(x, parse_dtype("bool"))),
    "Logsumexp": arrays.log_sum_exp,
    "Matmul": _matmul,
    "Mean": arrays.reduce_mean,
    "Mod": lambda b, x1, x2: arrays.apply_binary(b, "FloorMod", to_node(b, x1), to_node(b, x2)),
    "Moments": _moments,
    "Moveaxis": _move_axes,
    "Normalize": _normalize,
    "OneHot": _one_hot,
    "OnesLike": arrays.make_full_like(1),
    "Pad": _pad,
    "Prod": _make_accumulation(reduce.REDUCE_PROD),
    "Ravel": lambda b, x: b.reshape(x, [-1]),
    "Repeat": arrays.repeat,
    "Reshape": lambda b, x, newshape: arrays.reshape(b, x, newshape),
    "Resize": _resize,
    "Roll": lambda b, x, shift, axis: emit_tf_op(b, "Roll", x, shift, axis),
    "Round": _round,
    "SpaceToDepth": _make_block_rearrangement("SpaceToDepth"),
    "Split": _split,
    "Squeeze": arrays.squeeze,
    "Stack": lambda b, x, axis=0: b.stack(promote_operands(b, *x), axis),
    "Std": arrays.reduce_std,
    "Sum": _make_accumulation(reduce.SUM),
    "Swapaxes": _swap_axes,
    "Take": _take,
    "Tensordot": arrays.tensordot,
    "Tile": _tile,
    "TopK": lambda b, x, k, sorted=True, is_stable=True: emit_tf_op(b, "TopKV2", x, k),
    "Transpose": arrays.transpose,
    "Unstack": arrays.unstack,
    "Var": arrays.reduce_variance,
    "Where": lambda b, condition, x1, x2: arrays.where(b, condition, x1, x2),
    "ZerosLike": arrays.make_full_like(0),
}
