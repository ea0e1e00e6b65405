"""The kernels of the current LiteRT release: one row for every op."""

from typing import Any

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.types import BF16, BOOL, C64, C128, F16, F32, F64, I4, I8, I16, I32, I64, STRING, U8, U16, U32, U64
from batchconv.ops.linear import is_per_channel
from batchconv.targets.litert import versions
from batchconv.targets.litert.versions import (
    require_version,
    require_version_above_4d,
    require_version_for_5d_broadcast,
)
from batchconv.targets.target import CUSTOM, Kernel, ScaleLimit
from batchconv.targets.xnnpack import PRODUCT_SCALE_LIMIT

ANY_RANK = 64  # NumPy's limit
# Rewrites that are optional stay within these ranks, which are below the kernels' `max_rank`.
PORTABLE_BROADCAST_RANK = 4  # every release broadcasts operands of this rank
MAX_COMPLEX_MUL_RANK = 6
MAX_FUSED_PRELU_RANK = 4
MAX_FUSED_DENSE_RANK = 4

MIN_BLOCKWISE_DENSE_OUTPUTS = 4  # a FULLY_CONNECTED with blockwise weights fails with fewer output channels
SATURATING_OPS = frozenset({"ADD", "DIV", "MUL", "SUB"})  # these clamp an infinite result to the largest float32

_FLOAT = {F32: 1}
_BOOL = {BOOL: 1}
_NUMBERS = {F32: 1, I32: 1, I64: 1}
_8_BIT = {U8: 1, I8: 2}
_8_BIT_V1 = {U8: 1, I8: 1}
_8_OR_16_BIT = {**_8_BIT, I16: 3}
_NUMERIC = dict.fromkeys((BOOL, I8, I16, I32, I64, U8, U16, U32, U64, BF16, F16, F32, F64, C64, C128), 1)
_ALL = {**_NUMERIC, STRING: 1}
_ORDERED = {**_NUMBERS, **_8_BIT, I16: 4}
_CASTABLE = {**_NUMBERS, BOOL: 1, U8: 1, I16: 1, C64: 1, U32: 2, I8: 3, U16: 4, F16: 5, F64: 5, BF16: 7}
_NEAREST = {F32: 1, **_8_BIT, I16: 4}
_FIXED_OUTPUT_SCALE_LIMIT = ScaleLimit(min_input_scale=1e-7)

NO_KERNEL = Kernel({})
_UNCHECKED = Kernel({}, checks_operands=False)


def _get_cast_version(op: Any, node: Node, version: int) -> int:
    if op.dtype not in _CASTABLE:
        raise DiagnosticError(f"LiteRT cannot cast to {op.dtype}")
    return max(version, _CASTABLE[op.dtype])


def _map_names_to_kernel(names: str, kernel: Kernel) -> dict[str, Kernel]:
    return dict.fromkeys(names.split(), kernel)


_ELEMENTWISE = {
    **_map_names_to_kernel("CEIL COS FLOOR ROUND SIN SQUARE", Kernel(_FLOAT)),
    **_map_names_to_kernel("ERF ERFC", NO_KERNEL),
    **_map_names_to_kernel("EXP LOG SQRT", Kernel(_FLOAT, {I8: 2, I16: 2})),
    **_map_names_to_kernel("LOGISTIC TANH", Kernel(_FLOAT, _8_OR_16_BIT, scale_limit=_FIXED_OUTPUT_SCALE_LIMIT)),
    **_map_names_to_kernel("RELU_0_TO_1 RELU_N1_TO_1", Kernel(_FLOAT, _8_BIT_V1)),
    **_map_names_to_kernel("LOGICAL_AND LOGICAL_NOT LOGICAL_OR", Kernel(_BOOL)),
    **_map_names_to_kernel("BITWISE_XOR RIGHT_SHIFT", Kernel(dict.fromkeys((I8, I16, I32, U8, U16, U32), 1))),
    **_map_names_to_kernel("EQUAL NOT_EQUAL", Kernel({**_NUMBERS, BOOL: 1, STRING: 3}, _8_BIT)),
    **_map_names_to_kernel("GREATER GREATER_EQUAL LESS LESS_EQUAL", Kernel(_NUMBERS, _8_BIT)),
    **_map_names_to_kernel("COMPLEX_ABS IMAG REAL", Kernel({C64: 1, C128: 1})),
    **_map_names_to_kernel(
        "MAXIMUM MINIMUM", Kernel(_ORDERED, {**_8_BIT, I16: 4}, refine_version=require_version_for_5d_broadcast(3))
    ),
    "ABS": Kernel({F32: 1, I16: 4, I32: 5}, {I8: 2, I16: 3}),
    "ADD": Kernel({F32: 1, I32: 1, I64: 4}, _8_OR_16_BIT),
    "ATAN2": Kernel({F32: 1, F64: 1}, refine_version=versions.get_atan2_version),
    "BUCKETIZE": Kernel({**_NUMBERS, F64: 1}),
    "CAST": Kernel(_CASTABLE, refine_version=_get_cast_version),
    "DIV": Kernel({F32: 1, I32: 1}, {U8: 1}, refine_version=require_version_for_5d_broadcast(2)),
    "ELU": Kernel(_FLOAT, {I8: 1}),
    "FLOOR_DIV": Kernel({I32: 1, F32: 2, I8: 3, I16: 3}),
    "FLOOR_MOD": Kernel({**_NUMBERS, I8: 2, I16: 2}),
    "GELU": Kernel(_FLOAT, {U8: 2, I8: 2}),
    "HARD_SWISH": Kernel(_FLOAT, _8_BIT_V1, scale_limit=ScaleLimit(120)),
    "LEAKY_RELU": Kernel(_FLOAT, {**_8_BIT_V1, I16: 2}),
    "MUL": Kernel(
        {F32: 1, I32: 1, I64: 5, C64: 6, U32: 7},
        {**_8_BIT, I16: 4},
        refine_version=versions.get_mul_version,
        scale_limit=PRODUCT_SCALE_LIMIT,
    ),
    "NEG": Kernel(_NUMBERS),
    "POW": Kernel({F32: 1, I32: 1}),
    "PRELU": Kernel(_FLOAT, _8_BIT_V1, scale_limit=PRODUCT_SCALE_LIMIT),
    "RELU": Kernel(_FLOAT, {U8: 2, I8: 2, I16: 3}),
    "RELU6": Kernel(_FLOAT, _8_OR_16_BIT),
    "RSQRT": Kernel(_FLOAT, {I8: 2, I16: 3}),
    "SELECT_V2": Kernel({**_NUMBERS, BOOL: 1, **_8_BIT_V1, I16: 1, U32: 2}),
    "SIGN": Kernel({F32: 1, F64: 1, I32: 2}),
    "SQUARED_DIFFERENCE": Kernel({F32: 1, I32: 1}, {I8: 2}),
    "SUB": Kernel({F32: 1, I32: 1, I64: 4}, {**_8_BIT, I16: 5}, refine_version=require_version_for_5d_broadcast(3)),
}

_LAYERS = {
    **_map_names_to_kernel("CONV_3D CONV_3D_TRANSPOSE L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION", Kernel(_FLOAT)),
    **_map_names_to_kernel("AVERAGE_POOL_2D MAX_POOL_2D", Kernel(_FLOAT, _8_OR_16_BIT)),
    "BATCH_MATMUL": Kernel(_FLOAT, {I8: 2, I16: 3}, max_rank=5, scale_limit=PRODUCT_SCALE_LIMIT),
    "CONV_2D": Kernel(
        _FLOAT,
        {U8: 1, I8: 3, I16: 4},
        refine_version=versions.get_conv_version,
        scale_limit=PRODUCT_SCALE_LIMIT,
        # Only the int8 kernel supports groups.
        matches_float=lambda op, node, dtype: dtype == I8 or node.inputs[0].shape[3] == node.inputs[1].shape[3],
    ),
    "DEPTHWISE_CONV_2D": Kernel(
        _FLOAT, {U8: 1, I8: 3, I16: 5}, refine_version=versions.get_depthwise_version, scale_limit=PRODUCT_SCALE_LIMIT
    ),
    "FULLY_CONNECTED": Kernel(
        _FLOAT, {U8: 1, I8: 4, I16: 7}, refine_version=versions.get_dense_version, scale_limit=PRODUCT_SCALE_LIMIT
    ),
    "L2_NORMALIZATION": Kernel(_FLOAT, _8_BIT, max_rank=4, scale_limit=_FIXED_OUTPUT_SCALE_LIMIT),
    "LOG_SOFTMAX": Kernel(_FLOAT, _8_BIT, scale_limit=_FIXED_OUTPUT_SCALE_LIMIT),
    "RESIZE_BILINEAR": Kernel(
        _FLOAT, {**_8_BIT, I16: 4}, refine_version=require_version(3, lambda op, node: op.half_pixel_centers)
    ),
    "RESIZE_NEAREST_NEIGHBOR": Kernel(
        _NEAREST,
        _NEAREST,
        refine_version=require_version(3, lambda op, node: op.align_corners or op.half_pixel_centers),
        matches_float=lambda op, node, dtype: dtype == I16 or op.is_8_bit_kernel_exact(node.inputs[0], node),
    ),
    "SOFTMAX": Kernel(_FLOAT, _8_OR_16_BIT, scale_limit=_FIXED_OUTPUT_SCALE_LIMIT),
    "TRANSPOSE_CONV": Kernel(
        {F32: 3},  # a bias needs version 3
        {U8: 3, I8: 3, I16: 3},
        refine_version=require_version(4, lambda op, node: op.activation),
        scale_limit=PRODUCT_SCALE_LIMIT,
    ),
}

_REDUCTIONS = {
    **_map_names_to_kernel("MEAN REDUCE_MAX REDUCE_MIN", Kernel(_NUMBERS, _8_OR_16_BIT, ANY_RANK)),
    **_map_names_to_kernel("REDUCE_ALL REDUCE_ANY", Kernel(_BOOL, max_rank=ANY_RANK)),
    **_map_names_to_kernel("ARG_MAX ARG_MIN", Kernel({F32: 1, I32: 1, **_8_BIT, BOOL: 3}, _8_BIT, ANY_RANK)),
    **_map_names_to_kernel("UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN", Kernel({F32: 1, I32: 1})),
    **_map_names_to_kernel("UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM", Kernel({F32: 1, I32: 1})),
    "CUMSUM": Kernel(_NUMBERS, max_rank=ANY_RANK),
    "REDUCE_PROD": Kernel(_NUMBERS, {I8: 2, I16: 2}, ANY_RANK),
    "SUM": Kernel(_NUMBERS, _8_BIT, ANY_RANK),
    "TOPK_V2": Kernel({**_NUMBERS, **_8_OR_16_BIT}, {**_NUMBERS, **_8_OR_16_BIT}, ANY_RANK),
}

_ARRAYS = {
    **_map_names_to_kernel("COPY EXPAND_DIMS RESHAPE", Kernel(_ALL, max_rank=ANY_RANK)),
    **_map_names_to_kernel("DEPTH_TO_SPACE SPACE_TO_DEPTH", Kernel({**_NUMBERS, **_8_BIT}, {**_NUMBERS, **_8_BIT})),
    **_map_names_to_kernel(
        "BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND",
        Kernel(_ORDERED, _ORDERED, max_rank=4, refine_version=require_version(3, lambda op, node: node.rank != 4)),
    ),
    **_map_names_to_kernel(
        "PAD PADV2", Kernel({**_NUMBERS, **_8_OR_16_BIT}, max_rank=5, refine_version=require_version_above_4d(4))
    ),
    "BITCAST": Kernel(_NUMERIC, max_rank=ANY_RANK),
    "BROADCAST_TO": Kernel({**dict.fromkeys(_NUMERIC, 2), I8: 3, I16: 3}, max_rank=ANY_RANK),
    "CONCATENATION": Kernel({**_NUMBERS, **_8_OR_16_BIT, BOOL: 1, U32: 4}, max_rank=ANY_RANK),
    "DYNAMIC_UPDATE_SLICE": Kernel(
        {**_NUMBERS, BOOL: 1, I8: 1, F16: 3, I16: 4, BF16: 6},
        max_rank=6,
        refine_version=require_version(2, lambda op, node: node.inputs[2].dtype == I64),
    ),
    "FILL": Kernel({**_NUMBERS, BOOL: 2, STRING: 2, I8: 3, I16: 3, F16: 4}, max_rank=ANY_RANK),
    "GATHER": Kernel(
        {**_ORDERED, STRING: 1, BOOL: 3},
        max_rank=ANY_RANK,
        refine_version=require_version(5, lambda op, node: op.batch_dims),
    ),
    "GATHER_ND": Kernel({**_NUMBERS, **_8_BIT_V1, STRING: 2, I16: 3, BOOL: 5}),
    "MIRROR_PAD": Kernel({**_NUMBERS, **_8_OR_16_BIT}),
    "ONE_HOT": Kernel({**_NUMBERS, **_8_BIT_V1, BOOL: 1}),
    "PACK": Kernel({**_NUMBERS, **_8_OR_16_BIT, U32: 4}, max_rank=ANY_RANK),
    "RANGE": Kernel({F32: 1, I32: 1, I64: 2}),
    "REVERSE_SEQUENCE": Kernel({**_NUMBERS, U8: 1, I16: 1}),
    "REVERSE_V2": Kernel({**_NUMBERS, U8: 1, I16: 1, BOOL: 2, I8: 3}),
    "SCATTER_ND": Kernel({**_NUMBERS, **_8_BIT_V1, BOOL: 1}),
    "SHAPE": Kernel(_ALL, _ALL, ANY_RANK),
    "SLICE": Kernel(
        {**_ORDERED, BOOL: 1, STRING: 3, U32: 6}, max_rank=ANY_RANK, refine_version=require_version_above_4d(5)
    ),
    "SPARSE_TO_DENSE": Kernel({F32: 1, I32: 1, I64: 2, I8: 3, U8: 3}, max_rank=4),
    "SPLIT": Kernel({F32: 1, **_8_BIT, I32: 3, I16: 4}, max_rank=ANY_RANK),
    "SPLIT_V": Kernel({**_NUMBERS, **_8_BIT, I16: 1}, max_rank=ANY_RANK),
    "SQUEEZE": Kernel({**_ALL, STRING: 2}),
    "STRIDED_SLICE": Kernel(
        {**_NUMBERS, **_8_BIT, I16: 1, BOOL: 3, STRING: 5, U32: 7},
        max_rank=ANY_RANK,
        refine_version=require_version_above_4d(4),
    ),
    "TILE": Kernel({**_NUMBERS, U8: 1, BOOL: 1, STRING: 2, I8: 3}, max_rank=ANY_RANK),
    "TRANSPOSE": Kernel({**_NUMBERS, **_8_BIT, BOOL: 3, I16: 5}, refine_version=versions.get_transpose_version),
    "UNIQUE": Kernel({**_NUMBERS, **_8_BIT_V1, I16: 1}),
    "UNPACK": Kernel({F32: 1, I32: 1, U8: 2, I8: 2, BOOL: 3, I16: 4}, max_rank=ANY_RANK),
    "WHERE": Kernel({BOOL: 1, **dict.fromkeys((F32, I32, I64, I8, U8, U32), 2)}),
}

_QUANTIZATION = {
    "DEQUANTIZE": Kernel(
        {F16: 3},
        {**_8_OR_16_BIT, I4: 6},
        ANY_RANK,
        refine_version=require_version(5, lambda op, node: is_per_channel(node.inputs[0])),
    ),
    "FAKE_QUANT": Kernel(_FLOAT, max_rank=ANY_RANK, refine_version=versions.get_fake_quant_version),
    "QUANTIZE": Kernel(_FLOAT, {**_8_BIT_V1, I16: 2, I32: 2}, ANY_RANK, refine_version=versions.get_quantize_version),
}

_OTHERS = {
    **_map_names_to_kernel("ABSENT AFTER CONST INPUT PICK VARIABLE_TENSOR", NO_KERNEL),  # these write no operator
    **_map_names_to_kernel("AudioSpectrogram Mfcc MULTINOMIAL RFFT2D", Kernel(_FLOAT)),
    **_map_names_to_kernel("NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5", Kernel(_FLOAT)),
    **_map_names_to_kernel("RANDOM_STANDARD_NORMAL RANDOM_UNIFORM", Kernel({I32: 1})),
    **_map_names_to_kernel("CALL_ONCE IF VAR_HANDLE WHILE", _UNCHECKED),
    **_map_names_to_kernel("HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE", _UNCHECKED),
    **_map_names_to_kernel(
        "ASSIGN_VARIABLE READ_VARIABLE", _UNCHECKED._replace(refine_version=versions.get_variable_version)
    ),
    "OPAQUE": _UNCHECKED._replace(refine_version=lambda op, node, version: op.code_version),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": Kernel(_FLOAT, {I8: 1}, scale_limit=ScaleLimit()),
    "INITIAL_STATE": Kernel({F32: 2, I8: 3, I16: 3}),  # a BROADCAST_TO
    "TFLite_Detection_PostProcess": Kernel(_FLOAT, {U8: 1}),
    CUSTOM: _UNCHECKED,
}

KERNELS = _ELEMENTWISE | _LAYERS | _REDUCTIONS | _ARRAYS | _QUANTIZATION | _OTHERS
