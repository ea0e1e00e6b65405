"""TensorFlow's Python functions, by the names and parameters that TFOpLambda and SlicingOpLambda record."""

from typing import Any

from batchconv.builder import Builder
from batchconv.decompositions.resize import resize
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.types import F32, F64, I32, U32, U64
from batchconv.ops import elementwise as ops
from batchconv.ops import reduce
from batchconv.readers.keras.activations import ACTIVATIONS
from batchconv.readers.keras.formulas import compute_moments, normalize_l2, promote_operands, resolve_axes, to_node
from batchconv.readers.keras.operations import arrays
from batchconv.readers.keras.operations.arrays import Function, parse_dtype
from batchconv.readers.keras.operations.node_defs import emit_tf_op

_UNARY = (
    "abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp expm1 floor is_finite is_inf is_nan log log1p "
    "logical_not reciprocal rint round rsqrt sigmoid sign sin sinh softplus sqrt square tan tanh"
)
_BINARY = (
    "add atan2 equal greater greater_equal less less_equal logical_and logical_or maximum minimum not_equal pow "
    "squared_difference"
)
_BINARY_RENAMED = {"subtract": "Sub", "multiply": "Mul"}
_BINARY_RENAMED |= {"floordiv": "FloorDiv", "floormod": "FloorMod", "divide_no_nan": "DivNoNan"}
_REDUCTIONS = {"sum": reduce.SUM, "mean": reduce.MEAN, "prod": reduce.REDUCE_PROD, "max": reduce.REDUCE_MAX}
_REDUCTIONS |= {"min": reduce.REDUCE_MIN, "any": reduce.REDUCE_ANY, "all": reduce.REDUCE_ALL}


def _to_op_name(function: str) -> str:
    return "".join(word.capitalize() for word in function.split("_"))


def _make_binary(op: str) -> Function:
    return lambda b, x, y: arrays.apply_binary(b, op, x, y)


def _divide(b: Builder, x: Any, y: Any) -> Node:
    """Divide `x` by `y`. TensorFlow divides int32 in float64 too."""
    x, y = promote_operands(b, x, y)
    return arrays.apply_binary(b, "RealDiv", b.cast(x, F64) if x.dtype in (I32, U32, U64) else x, y)


def _make_arg_reduction(op: str) -> Function:
    return lambda b, x, axis=None, output_type="int64": emit_tf_op(
        b, op, x, axis or 0, output_type=parse_dtype(output_type)
    )


def _make_block_rearrangement(op: str) -> Function:
    return lambda b, x, block_size, data_format="NHWC": emit_tf_op(
        b, op, x, block_size=block_size, data_format=data_format
    )


def _one_hot(
    b: Builder, x: Node, depth: Any, on_value: Any = None, off_value: Any = None, axis: Any = None, dtype: Any = None
) -> Any:
    explicit_value = on_value if on_value is not None else off_value
    result_dtype = parse_dtype(dtype) if dtype else F32 if explicit_value is None else to_node(b, explicit_value).dtype
    values = (
        b.cast(to_node(b, v, result_dtype), result_dtype) for v in (1 if on_value is None else on_value, off_value or 0)
    )
    return emit_tf_op(b, "OneHot", x, depth, *values, axis=-1 if axis is None else axis)


def _resize(
    b: Builder,
    x: Node,
    size: Any,
    method: str = "bilinear",
    antialias: bool = False,
    preserve_aspect_ratio: bool = False,
) -> Node:
    if preserve_aspect_ratio:
        raise DiagnosticError("preserve_aspect_ratio is not supported")
    return resize(b, x, to_node(b, size), method, antialias)


def _make_v1_resize(op: str) -> Function:
    return lambda b, x, size, align_corners=False, half_pixel_centers=False: emit_tf_op(
        b, op, x, size, align_corners=align_corners, half_pixel_centers=half_pixel_centers
    )


def _gather(
    b: Builder, x: Any, indices: Any, axis: Any = None, batch_dims: int = 0, validate_indices: Any = None
) -> Any:
    return emit_tf_op(b, "GatherV2", x, indices, batch_dims if axis is None else axis, batch_dims=batch_dims)


def _gather_nd(b: Builder, x: Any, indices: Any, batch_dims: int = 0, bad_indices_policy: str = "") -> Any:
    if batch_dims or bad_indices_policy == "IGNORE":
        raise DiagnosticError(
            f"batch_dims must be 0 and bad_indices_policy must not be 'IGNORE'; got {batch_dims} and "
            f"{bad_indices_policy!r}"
        )
    return emit_tf_op(b, "GatherNd", x, indices)


def _matmul(builder: Builder, x: Any, b: Any, **flags: Any) -> Node:
    """Multiply `x` by `b`. `flags` other than transpose and adjoint are hints about sparsity and gradients."""
    if "output_type" in flags:
        raise DiagnosticError(f"output_type={flags['output_type']!r} is not supported")
    transposes = [bool(flags.get(f"transpose_{side}") or flags.get(f"adjoint_{side}")) for side in "ab"]
    return arrays.matmul(builder, x, b, *transposes)


def _norm(b: Builder, x: Node, ord: Any = "euclidean", axis: Any = None, keepdims: bool = False) -> Node:
    axes = resolve_axes(x, axis)
    if ord == "euclidean" or (ord == 2 and (axis is None or len(axes) == 1)):
        return b.emit(ops.SQRT, b.reduce(reduce.SUM, b.emit(ops.SQUARE, x), axes, keepdims))
    if ord == 1 and (axis is None or len(axes) == 1):
        return b.reduce(reduce.SUM, b.emit(ops.ABS, x), axes, keepdims)
    raise DiagnosticError(f"the norm of order {ord!r} is not supported")


def _range(b: Builder, start: Any, limit: Any = None, delta: Any = 1, dtype: Any = None) -> Any:
    bounds = promote_operands(b, *((0, start) if limit is None else (start, limit)), delta)
    return emit_tf_op(b, "Range", *(b.cast(x, parse_dtype(dtype)) if dtype else x for x in bounds))


def _make_full(value: float) -> Function:
    return lambda b, shape, dtype="float32": b.full(to_node(b, shape), value, parse_dtype(dtype))


def _strided_slice(b: Builder, x: Node, begin: Any, end: Any, strides: Any = None, **masks: int) -> Any:
    ones = b.full(b.shape_of(to_node(b, begin)), 1, I32)
    return emit_tf_op(b, "StridedSlice", x, begin, end, ones if strides is None else strides, **masks)


FUNCTIONS: dict[str, Function] = {
    **{f"math.{name}": arrays.make_unary(_to_op_name(name), floats=False) for name in _UNARY.split()},
    **{f"math.{name}": _make_binary(_to_op_name(name)) for name in _BINARY.split()},
    **{f"math.{name}": _make_binary(op) for name, op in _BINARY_RENAMED.items()},
    **{f"math.reduce_{name}": arrays.make_reduction(op) for name, op in _REDUCTIONS.items()},
    **{f"nn.{name}": ACTIVATIONS[name] for name in ("relu", "relu6", "elu", "selu", "gelu", "softsign", "swish")},
    "__operators__.add": _make_binary("Add"),
    "__operators__.eq": lambda b, x, other: arrays.apply_binary(b, "Equal", x, other),
    "__operators__.getitem": lambda b, x, slice_spec: arrays.get_item(b, x, slice_spec),
    "__operators__.ne": lambda b, x, other: arrays.apply_binary(b, "NotEqual", x, other),
    "broadcast_to": lambda b, x, shape: b.broadcast_to(to_node(b, x), to_node(b, shape)),
    "cast": lambda b, x, dtype: b.cast(x, parse_dtype(dtype)),
    "clip_by_value": lambda b, x, clip_value_min, clip_value_max: arrays.clip(b, x, clip_value_min, clip_value_max),
    "concat": lambda b, values, axis: b.concat(promote_operands(b, *values), axis),
    "convert_to_tensor": lambda b, x, dtype=None, dtype_hint=None: b.cast(
        y := to_node(b, x), parse_dtype(dtype or y.dtype)
    ),
    "expand_dims": lambda b, x, axis: emit_tf_op(b, "ExpandDims", x, axis),
    "fill": lambda b, dims, value: emit_tf_op(b, "Fill", dims, value),
    "floor_div": _make_binary("FloorDiv"),
    "gather": _gather,
    "gather_nd": _gather_nd,
    "identity": lambda b, x: x,
    "image.resize": _resize,
    "compat.v1.image.resize_bilinear": _make_v1_resize("ResizeBilinear"),
    "compat.v1.image.resize_nearest_neighbor": _make_v1_resize("ResizeNearestNeighbor"),
    "linalg.matmul": _matmul,
    "math.add_n": lambda b, inputs: emit_tf_op(b, "AddN", *promote_operands(b, *inputs)),
    "math.argmax": _make_arg_reduction("ArgMax"),
    "math.argmin": _make_arg_reduction("ArgMin"),
    "math.cumsum": lambda b, x, axis=0, exclusive=False, reverse=False: emit_tf_op(
        b, "Cumsum", x, axis, exclusive=exclusive, reverse=reverse
    ),
    "math.divide": _divide,
    "math.l2_normalize": lambda b, x, axis=None, epsilon=1e-12: normalize_l2(b, x, resolve_axes(x, axis), epsilon),
    "math.log_sigmoid": ACTIVATIONS["log_sigmoid"],
    "math.negative": arrays.make_unary("Neg", floats=False),
    "math.reduce_logsumexp": arrays.log_sum_exp,
    "math.reduce_std": arrays.reduce_std,
    "math.reduce_variance": arrays.reduce_variance,
    "math.top_k": lambda b, x, k=1, sorted=True, index_type="int32": emit_tf_op(
        b, "TopKV2", x, k, index_type=parse_dtype(index_type)
    ),
    "math.truediv": _divide,
    "nn.bias_add": lambda b, x, bias, data_format="NHWC": emit_tf_op(b, "BiasAdd", x, bias, data_format=data_format),
    "nn.depth_to_space": _make_block_rearrangement("DepthToSpace"),
    "nn.leaky_relu": lambda b, x, alpha=0.2: b.emit(ops.LeakyRelu(alpha), x),
    "nn.log_softmax": lambda b, x, axis=None: ACTIVATIONS["log_softmax"](b, x, -1 if axis is None else axis),
    "nn.moments": lambda b, x, axes, keepdims=False: [
        y if keepdims else b.squeeze(y, *resolve_axes(x, axes)) for y in compute_moments(b, x, resolve_axes(x, axes))
    ],
    "nn.silu": lambda b, x, beta=1.0: b.mul(x, b.emit(ops.LOGISTIC, b.mul(x, beta))),
    "nn.softmax": lambda b, x, axis=None: ACTIVATIONS["softmax"](b, x, -1 if axis is None else axis),
    "nn.space_to_depth": _make_block_rearrangement("SpaceToDepth"),
    "norm": _norm,
    "one_hot": _one_hot,
    "ones": _make_full(1),
    "ones_like": arrays.make_full_like(1),
    "pad": arrays.pad,
    "range": _range,
    "repeat": arrays.repeat,
    "reshape": arrays.reshape,
    "reverse": lambda b, x, axis: b.reverse(x, *resolve_axes(x, axis)),
    "roll": lambda b, x, shift, axis: emit_tf_op(b, "Roll", x, shift, axis),
    "shape": lambda b, x, out_type="int32": emit_tf_op(b, "Shape", x, out_type=parse_dtype(out_type)),
    "slice": lambda b, x, begin, size: emit_tf_op(b, "Slice", x, begin, size),
    "split": lambda b, x, num_or_size_splits, axis=0, num=None: arrays.split(b, x, num_or_size_splits, axis),
    "squeeze": arrays.squeeze,
    "stack": lambda b, values, axis=0: b.stack(promote_operands(b, *values), axis),
    "stop_gradient": lambda b, x: x,
    "strided_slice": _strided_slice,
    "tensordot": lambda builder, x, b, axes: arrays.tensordot(builder, x, b, axes),
    "tile": lambda b, x, multiples: emit_tf_op(b, "Tile", x, multiples),
    "transpose": lambda b, x, perm=None, conjugate=False: arrays.transpose(b, x, perm),
    "unstack": arrays.unstack,
    "where": arrays.where,
    "zeros": _make_full(0),
    "zeros_like": arrays.make_full_like(0),
}

# Keras records some functions under their TensorFlow 1 names. These have the same semantics in both versions.
_UNCHANGED = "floor_div gather gather_nd nn.depth_to_space nn.space_to_depth norm pad shape squeeze transpose"
FUNCTIONS |= {f"compat.v1.{name}": FUNCTIONS[name] for name in _UNCHANGED.split()}
