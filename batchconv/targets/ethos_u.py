"""Arm's Ethos-U NPUs, as Vela 5.3 compiles for them. An operator that Vela leaves to the CPU runs in TFLite Micro."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

from batchconv.ir import Node
from batchconv.ir.dims import is_static
from batchconv.ir.types import BOOL, I8, I16, I32, I64, U8, get_dtype_name
from batchconv.ops.windows import Padding
from batchconv.targets.litert import LITERT
from batchconv.targets.micro import MICRO
from batchconv.targets.target import Target

MAX_U55_STRIDE = 3
_MAX_PADDED_POOL_SIZE = 8
_MAX_POOL_HEIGHT = 256
_MAX_AXIS_LENGTH = 1 << 16
_MAX_MEAN_AXIS_LENGTH = 4096
_MAX_U55_ARG_MAX_DEPTH = 127
_MAX_U85_RESIZE_FACTOR = 1024


def _parse_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# U65 has the operators and constraints of U55.
_U55_OPS = _parse_names(
    """ABS ADD ARG_MAX AVERAGE_POOL_2D BATCH_MATMUL CONCATENATION CONV_2D DEPTHWISE_CONV_2D ELU EXP EXPAND_DIMS
    FULLY_CONNECTED GELU HARD_SWISH LEAKY_RELU LOG LOGISTIC MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL NEG
    PACK PAD PADV2 PRELU QUANTIZE REDUCE_MAX REDUCE_MIN RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 RESHAPE
    RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 RSQRT SLICE SOFTMAX SPLIT SPLIT_V SQUARED_DIFFERENCE
    SQUEEZE STRIDED_SLICE SUB SUM TANH TILE TRANSPOSE TRANSPOSE_CONV UNIDIRECTIONAL_SEQUENCE_LSTM UNPACK"""
)
_U85_OPS = _U55_OPS | _parse_names(
    """ASSIGN_VARIABLE CAST DIV EQUAL GATHER GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND LOGICAL_NOT
    LOGICAL_OR NOT_EQUAL READ_VARIABLE REDUCE_ALL REDUCE_ANY SCATTER_ND SELECT_V2"""
)
# These need no quantization parameters.
_U55_UNQUANTIZED_OPS = _parse_names("ARG_MAX EXPAND_DIMS MIRROR_PAD PAD PADV2 QUANTIZE TRANSPOSE")
_U85_UNQUANTIZED_OPS = _U55_UNQUANTIZED_OPS | _parse_names(
    "ASSIGN_VARIABLE GATHER READ_VARIABLE REDUCE_ALL REDUCE_ANY SCATTER_ND SELECT_V2"
)
_U55_INT32_OPS = _parse_names(
    """ADD ARG_MAX BATCH_MATMUL EXPAND_DIMS FULLY_CONNECTED MIRROR_PAD MUL NEG RESHAPE SQUEEZE SUB SUM TRANSPOSE"""
)

# Vela compiles these to lookup tables, so they need no integer kernel in TFLite Micro. A float GELU is legal only so
# that it reaches the quantizer.
_TABLE_KERNELS = {
    name: LITERT.kernels[name]._replace(quantized=dict.fromkeys(dtypes, 2))
    for name, dtypes in {"EXP": (I8, I16), "GELU": (I8,), "LOG": (I8, I16)}.items()
}

type _Constraint = Callable[[Any, Node], str | None]  # maps an op and its node to the violated constraint


def _check_constant_parameters(op: Any, node: Node) -> str | None:
    return None if all(x.is_constant for x in node.inputs[1:]) else "an operand after the first is not constant"


def _check_bias(op: Any, node: Node) -> str | None:
    return None if op.get_input_weights_bias(node.inputs)[2].is_constant else "the bias is not constant"


def _check_pool_size(op: Any, node: Node) -> str | None:
    if op.name == "AVERAGE_POOL_2D" and op.padding is Padding.SAME and max(op.size) > _MAX_PADDED_POOL_SIZE:
        return f"with SAME padding, the window is at most {_MAX_PADDED_POOL_SIZE}; got {list(op.size)}"
    if op.size[0] > _MAX_POOL_HEIGHT or math.prod(op.size) > _MAX_AXIS_LENGTH:
        return f"the window has at most {_MAX_POOL_HEIGHT} rows and {_MAX_AXIS_LENGTH} elements; got {list(op.size)}"
    return None


def _check_mean(op: Any, node: Node) -> str | None:
    x, axes = node.inputs[0], node.inputs[1].ints
    if axes is None:
        return "the axes are not constant"
    shape, reduced = _get_static_shape(x), {axis % x.rank for axis in axes}
    if math.prod(shape[:-3]) > 1:
        return f"the batch must be 1; got shape {list(shape)}"
    if x.rank >= 3 and x.rank - 1 in reduced and 1 not in shape[-3:]:
        return f"a mean over channels needs a height, width or depth of 1; got shape {list(shape)}"
    lengths = [shape[axis] for axis in reduced]
    if max(lengths, default=1) > _MAX_MEAN_AXIS_LENGTH:
        return f"a reduced axis has at most {_MAX_MEAN_AXIS_LENGTH} elements; got {max(lengths)}"
    if math.prod(lengths) > (limit := {I16: 1 << 16, U8: 1 << 23}.get(x.dtype, 1 << 24)):
        return f"at most {limit} elements can be reduced; got {math.prod(lengths)}"
    return None


def _check_softmax(op: Any, node: Node) -> str | None:
    row_count = math.prod(_get_static_shape(node)[-3:-1])
    return f"the limit is {_MAX_AXIS_LENGTH} rows; got {row_count}" if row_count > _MAX_AXIS_LENGTH else None


def _check_slice_strides(op: Any, node: Node) -> str | None:
    strides = node.inputs[3].ints or ()
    if all(stride == 1 or (stride > 0 and axis - len(strides) in (-3, -2)) for axis, stride in enumerate(strides)):
        return None
    return f"strides must be positive, and 1 except along height and width; got {list(strides)}"


def _check_transposed_shape(op: Any, node: Node) -> str | None:
    x, weights, _ = op.get_input_weights_bias(node.inputs)
    expected = [
        length * stride + (0 if op.padding is Padding.SAME else max(size - stride, 0))
        for length, size, stride in zip(x.shape[1:3], weights.shape[1:3], op.strides)
    ]
    actual = list(node.shape[1:3])
    return None if actual == expected else f"the output size must be {expected}; got {actual}"


def _check_8_bit_table(op: Any, node: Node) -> str | None:
    return "the lookup table has 8 bits; got int16" if node.dtype == I16 else None


def _check_u55_strides(op: Any, node: Node) -> str | None:
    if max(op.strides) <= MAX_U55_STRIDE:
        return None
    if op.name == "DEPTHWISE_CONV_2D":
        return f"strides are at most {MAX_U55_STRIDE}; got {list(op.strides)}"
    if op.padding is Padding.VALID and max(getattr(op, "dilations", (1,))) == 1:
        return None
    return f"a stride above {MAX_U55_STRIDE} needs VALID padding and no dilation; got {list(op.strides)}"


def _check_u55_transposed_strides(op: Any, node: Node) -> str | None:
    x, weights, _ = op.get_input_weights_bias(node.inputs)
    is_1d = sorted(op.strides) == [1, 2] and x.shape[axis := 1 + op.strides.index(1)] == weights.shape[axis] == 1
    return None if is_1d or op.strides in ((1, 1), (2, 2)) else f"strides must be 1 or 2; got {list(op.strides)}"


def _check_u55_arg_max(op: Any, node: Node) -> str | None:
    x, axis = node.inputs
    if axis.scalar not in (-1, x.rank - 1):
        return "the axis must be the last one"
    depth = _get_static_shape(x)[-1]
    return f"the limit is {_MAX_U55_ARG_MAX_DEPTH} classes; got {depth}" if depth > _MAX_U55_ARG_MAX_DEPTH else None


def _check_u55_matmul(op: Any, node: Node) -> str | None:
    dtype = node.inputs[0].dtype
    return None if dtype == I8 else f"operands must be int8; got {get_dtype_name(dtype)}"


def _check_u55_reverse(op: Any, node: Node) -> str | None:
    axes = [axis % node.rank - node.rank for axis in node.inputs[1].ints or (-1,)]
    return None if axes in ([-3], [-2]) else "only the height or the width can be reversed"


def _get_resize_factors(op: Any, node: Node) -> list[float]:
    """Return the scale factors of the height and width, except for an axis whose length is 1 before and after."""
    lengths = zip(_get_static_shape(node.inputs[0])[1:3], _get_static_shape(node)[1:3])
    return [
        (new - 1) / (old - 1) if op.align_corners and old > 1 else new / old for old, new in lengths if old * new > 1
    ]


def _is_trivial_resize(node: Node) -> bool:
    return node.inputs[0].shape[1:3] in ((1, 1), node.shape[1:3])


def _check_u55_resize(op: Any, node: Node) -> str | None:
    allowed = [2] if op.half_pixel_centers and op.name == "RESIZE_BILINEAR" else [2, 4, 8]
    factors = _get_resize_factors(op, node)
    if _is_trivial_resize(node) or (len(set(factors)) == 1 and factors[0] in allowed):
        return None
    return f"height and width must have the same scale factor, out of {allowed}; got {factors}"


def _check_u85_resize(op: Any, node: Node) -> str | None:
    factors = _get_resize_factors(op, node)
    if _is_trivial_resize(node):
        return None
    if max(factors) > _MAX_U85_RESIZE_FACTOR * (1 + op.align_corners):
        return f"the scale factors {factors} are too large"
    if op.name == "RESIZE_BILINEAR" and not all(x >= 1 and math.log2(x).is_integer() for x in factors):
        return f"scale factors must be powers of two; got {factors}"
    return None


def _check_u85_gather(op: Any, node: Node) -> str | None:
    return None if op.axis == op.batch_dims else f"axis must equal batch_dims; got {op.axis} and {op.batch_dims}"


def _check_u85_scatter(op: Any, node: Node) -> str | None:
    indices = node.inputs[0].value
    if indices is not None and indices.shape[-1] == 1 and len(set(indices.flat)) == indices.size:
        return None
    return "indices must be constant, unique and of depth 1"


_COMMON_CONSTRAINTS: Mapping[_Constraint, str] = {
    _check_constant_parameters: "MIRROR_PAD PAD PADV2 SLICE STRIDED_SLICE TRANSPOSE",
    _check_bias: "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV",
    _check_pool_size: "AVERAGE_POOL_2D MAX_POOL_2D",
    _check_mean: "MEAN",
    _check_softmax: "SOFTMAX",
    _check_slice_strides: "STRIDED_SLICE",
    _check_transposed_shape: "TRANSPOSE_CONV",
    _check_8_bit_table: "ELU GELU",
}
_U55_CONSTRAINTS: Mapping[_Constraint, str] = {
    **_COMMON_CONSTRAINTS,
    _check_u55_strides: "AVERAGE_POOL_2D CONV_2D DEPTHWISE_CONV_2D MAX_POOL_2D",
    _check_u55_transposed_strides: "TRANSPOSE_CONV",
    _check_u55_arg_max: "ARG_MAX",
    _check_u55_matmul: "BATCH_MATMUL",
    _check_u55_reverse: "REVERSE_V2",
    _check_u55_resize: "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR",
}
_U85_CONSTRAINTS: Mapping[_Constraint, str] = {
    **_COMMON_CONSTRAINTS,
    _check_u85_resize: "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR",
    _check_u85_gather: "GATHER",
    _check_u85_scatter: "SCATTER_ND",
}


def _get_static_shape(node: Node) -> tuple[int, ...]:
    return tuple(dim if isinstance(dim, int) else 1 for dim in node.shape)


def _check_feature_maps(node: Node, is_u85: bool) -> str | None:
    name = node.op.name
    operands = node.inputs[node.op.data_operands][:2]
    result_types = node.type.results or [node.type]
    for type in (*(x.type for x in operands), *result_types):
        dtype_name = get_dtype_name(type.dtype)
        if "VARIABLE" in name and type.dtype.kind not in "iubf":
            continue  # the handle
        if type.dtype not in (I8, U8, I16, I32, I64) and not (is_u85 and type.dtype == BOOL):
            return f"the NPU has no {dtype_name} tensors"
        if not is_u85 and type.dtype in (I32, I64) and name not in _U55_INT32_OPS:
            return f"the NPU has no {name} for {dtype_name}"
        if (
            not type.quant
            and type.dtype not in (BOOL, I32)
            and name not in (_U85_UNQUANTIZED_OPS if is_u85 else _U55_UNQUANTIZED_OPS)
        ):
            return f"the NPU needs quantization parameters, which an unquantized {dtype_name} tensor lacks"
        if not is_static(type.shape[1:]):
            return "the NPU needs static shapes"
    is_scalar = not all(type.shape for type in (*(x.type for x in operands if not x.is_constant), *result_types))
    if is_scalar and "VARIABLE" not in name:
        return "the NPU has no run-time tensors of rank 0"
    return None


def get_fallback_reason(node: Node, is_u85: bool) -> str | None:
    """Return why Vela leaves `node` to the CPU, or None if it compiles `node` for the NPU."""
    op = node.op
    if op.name not in (_U85_OPS if is_u85 else _U55_OPS):
        return f"the NPU has no {op.name}" + ("; Ethos-U85 has" if op.name in _U85_OPS else "")
    return _check_feature_maps(node, is_u85) or _check_constraints(node, is_u85)


def _check_constraints(node: Node, is_u85: bool) -> str | None:
    for check, names in (_U85_CONSTRAINTS if is_u85 else _U55_CONSTRAINTS).items():
        if node.op.name in names.split() and (reason := check(node.op, node)):
            return reason
    return None


@cache
def create_target(accelerator: str) -> Target:
    """Return the target for `accelerator`, such as "ethos-u55-128"."""
    is_u85 = accelerator.startswith("ethos-u85")
    return replace(
        MICRO,
        kernels={**MICRO.kernels, **_TABLE_KERNELS},
        recurrent_form="unrolled",
        supports_control_flow=False,
        has_arena=False,  # Vela plans the memory, and would copy an existing plan into its rewritten graph
        accelerator="NPU",
        get_fallback_reason=partial(get_fallback_reason, is_u85=is_u85),
        requires_integers=True,
        supports_bool_arrays=is_u85,  # Vela inserts a bitwise AND for them, which only U85 has
        max_int64_bias=MICRO.max_int64_bias if is_u85 else 2.0**38,  # U55 stores a bias in 40 bits
    )
