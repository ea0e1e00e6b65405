"""The kernels of TFLite Micro: one row for every op. `tests/targets/test_micro_kernels.py` runs them in the runtime.

A row is the intersection with LiteRT's, because verification also runs the file in LiteRT.
"""

from collections.abc import Callable, Collection
from typing import Any

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, Node
from batchconv.ir.types import BOOL, F32, I8, I16, I32, I64, U8, U32, get_dtype_name
from batchconv.ops.linear import is_per_channel
from batchconv.targets.litert.kernels import ANY_RANK
from batchconv.targets.litert.kernels import KERNELS as LITERT_KERNELS
from batchconv.targets.target import CUSTOM, Kernel

type _Check = Callable[[Node], None]  # raises `DiagnosticError` for an illegal node

MAX_RANK = 6  # of the runtime's RuntimeShape, which aborts above it
MAX_CONCATENATION_INPUTS = 10
_MAX_GATHER_ND_DEPTH = 5
_CASTABLE = (F32, I8, I16, I32, U32, BOOL)
_QUANTIZE_RESULTS = {F32: (I8, I16), I8: (I8, U8, I16, I32), I16: (I8, I16, I32), I32: (I8, I16), U8: (I8,)}
# Builtins that the runtime registers, and that the reader has no op for.
_UNMODELED_LAYERS = frozenset({"SVDF", "UNIDIRECTIONAL_SEQUENCE_LSTM"})
_UNMODELED_BUILTINS = _UNMODELED_LAYERS | {"ADD_N", "BROADCAST_ARGS", "EMBEDDING_LOOKUP", "ZEROS_LIKE"}
CONSTANT_HINT = "Fix the inputs that the value depends on with input_shapes or constants."


def _require_constant(role: str, *indices: int) -> _Check:
    def check_operands(node: Node) -> None:
        if not all(node.inputs[index].is_constant for index in indices):
            raise DiagnosticError(f"TFLite Micro's {node.op.name} takes only constant {role}", CONSTANT_HINT)

    return check_operands


def _require(predicate: Callable[[Any], object], requirement: str) -> _Check:
    def check_predicate(node: Node) -> None:
        if not predicate(node):
            operand_types = ", ".join(str(x.type) for x in node.inputs[:3])
            raise DiagnosticError(f"TFLite Micro's {node.op.name} {requirement}; got {operand_types}")

    return check_predicate


def _check_cast(node: Node) -> None:
    if node.dtype not in _CASTABLE:
        raise DiagnosticError(f"TFLite Micro cannot cast to {get_dtype_name(node.dtype)}")


def _check_quantize(node: Node) -> None:
    if node.dtype not in _QUANTIZE_RESULTS[node.inputs[0].dtype] or is_per_channel(node):
        hint = "Use int8 or float32 for input_type and output_type."
        raise DiagnosticError(f"TFLite Micro cannot quantize {node.inputs[0].type} to {node.type}", hint)


def _check_opaque(node: Any) -> None:
    builtin = node.op.builtin
    if builtin.custom_options is None and builtin.code not in _UNMODELED_BUILTINS | _SUPPORTED.keys():
        raise DiagnosticError(f"TFLite Micro has no {builtin.code} kernel")
    if builtin.custom_options is not None and builtin.code.startswith("Flex"):
        raise DiagnosticError(f"TFLite Micro has no Flex delegate, which {builtin.code} needs")
    if builtin.custom_options is None and builtin.code in _LAYERS.keys() | _UNMODELED_LAYERS and _is_hybrid(node):
        reason = f"TFLite Micro's {builtin.code} takes no quantized weights with float activations"
        raise DiagnosticError(reason, "Convert the float model that the source was quantized from.")


def _is_hybrid(node: Node) -> bool:
    return any(x.dtype == F32 and not x.is_constant for x in node.inputs) and any(x.type.quant for x in node.inputs)


def _restrict_rows(
    names: str,
    dtypes: Collection[DType] | None = None,
    quantized: Collection[DType] = (),
    *checks: _Check,
    max_rank: int = MAX_RANK,
) -> dict[str, Kernel]:
    """Return LiteRT's rows for `names`, limited to the given dtypes and rank and to nodes that pass `checks`."""

    def restrict_row(row: Kernel) -> Kernel:
        def refine_version(op: Any, node: Node, version: int) -> int:
            for check in checks:
                check(node)
            return row.refine_version(op, node, version) if row.refine_version else version

        return row._replace(
            dtypes={dtype: version for dtype, version in row.dtypes.items() if dtypes is None or dtype in dtypes},
            quantized={dtype: version for dtype, version in row.quantized.items() if dtype in quantized},
            max_rank=min(max_rank, row.max_rank),
            refine_version=refine_version if checks else row.refine_version,
        )

    return {name: restrict_row(LITERT_KERNELS[name]) for name in names.split()}


_FLOAT, _INT8, _INT8_OR_16 = (F32,), (I8,), (I8, I16)
_MOVABLE = (F32, I8, I16, I32)
_NOT_HYBRID = _require(lambda node: not _is_hybrid(node), "takes no quantized weights with float activations")
_INT8_WEIGHTS = _require(lambda node: node.inputs[1].dtype in (F32, I8), "takes only float32 or int8 weights")
_INT32_INDICES = _require(lambda node: node.inputs[1].dtype == I32, "takes only int32 indices")
_CONSTANT_AXES = _require_constant("axes", 1)

_ELEMENTWISE = {
    **_restrict_rows("CEIL EXP FLOOR NEG ROUND", _FLOAT),
    **_restrict_rows("COS LOG SIN SQRT SQUARE", _FLOAT, max_rank=ANY_RANK),
    **_restrict_rows("ABS RSQRT", _FLOAT, _INT8_OR_16),
    **_restrict_rows("LEAKY_RELU LOGISTIC RELU RELU6 TANH", _FLOAT, _INT8_OR_16),
    **_restrict_rows("ELU HARD_SWISH", _FLOAT, _INT8),
    **_restrict_rows("LOGICAL_NOT", (BOOL,)),
    **_restrict_rows("LOGICAL_AND LOGICAL_OR", (BOOL,), max_rank=4),
    **_restrict_rows("ADD MUL SUB", (F32, I32), _INT8_OR_16, max_rank=5),
    **_restrict_rows("DIV", (F32, I32), max_rank=5),
    **_restrict_rows("FLOOR_DIV FLOOR_MOD", _FLOAT, max_rank=4),
    **_restrict_rows("MAXIMUM MINIMUM", (*_MOVABLE, I64), _INT8_OR_16, max_rank=5),
    **_restrict_rows("PRELU", _FLOAT, _INT8, max_rank=4),
    **_restrict_rows("SQUARED_DIFFERENCE", (F32, I32), _INT8, max_rank=4),
    **_restrict_rows("EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL", (F32, I32, I64, BOOL), _INT8, max_rank=4),
    **_restrict_rows("SELECT_V2", (F32, I8, I16), max_rank=5),
    **_restrict_rows("CAST", _CASTABLE, (), _check_cast),
}

_LAYERS = {
    **_restrict_rows("AVERAGE_POOL_2D MAX_POOL_2D SOFTMAX", _FLOAT, _INT8_OR_16),
    **_restrict_rows("L2_NORMALIZATION LOG_SOFTMAX", _FLOAT, _INT8),
    **_restrict_rows("L2_POOL_2D", _FLOAT),
    **_restrict_rows("CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED", _FLOAT, _INT8_OR_16, _NOT_HYBRID, _INT8_WEIGHTS),
    **_restrict_rows(
        "BATCH_MATMUL",
        _FLOAT,
        _INT8_OR_16,
        _require(lambda node: node.inputs[0].dtype == node.inputs[1].dtype, "takes operands of one dtype"),
        _require(lambda node: not is_per_channel(node.inputs[1]), "takes no per-channel scales"),
    ),
    **_restrict_rows(
        "TRANSPOSE_CONV",
        _FLOAT,
        _INT8_OR_16,
        _require(lambda node: (node.inputs[1].dtype == F32) == (node.dtype == F32), "takes no hybrid weights"),
    ),
    **_restrict_rows("RESIZE_BILINEAR", _FLOAT, _INT8, _require_constant("sizes", 1)),
    **_restrict_rows("RESIZE_NEAREST_NEIGHBOR", (F32, I8, I16), _INT8_OR_16, _require_constant("sizes", 1)),
}

_REDUCTIONS = {
    **_restrict_rows("MEAN SUM", _FLOAT, _INT8_OR_16, _CONSTANT_AXES),
    **_restrict_rows("REDUCE_MAX REDUCE_MIN", _FLOAT, _INT8, _CONSTANT_AXES),
    **_restrict_rows("REDUCE_ALL", (BOOL,), (), _CONSTANT_AXES),
    **_restrict_rows("CUMSUM", _FLOAT),
    **_restrict_rows(
        "ARG_MAX ARG_MIN", (F32, I8), _INT8, _require(lambda node: node.dtype == I32, "returns only int32 indices")
    ),
}

_ARRAYS = {
    **_restrict_rows("COPY RESHAPE", (*_MOVABLE, I64, U8, U32, BOOL), max_rank=ANY_RANK),
    **_restrict_rows("SQUEEZE", (*_MOVABLE, I64, U8, U32, BOOL)),
    **_restrict_rows("SHAPE", None, (I8, U8, I16), _require(lambda node: node.dtype == I32, "returns only int32")),
    **_restrict_rows("EXPAND_DIMS", (F32, I8, I16), (), _CONSTANT_AXES),
    **_restrict_rows("BATCH_TO_SPACE_ND DEPTH_TO_SPACE SPACE_TO_BATCH_ND SPACE_TO_DEPTH", (F32, I8), _INT8),
    **_restrict_rows("BROADCAST_TO", (*_MOVABLE, I64, U8, BOOL), (), _require_constant("shapes", 1), max_rank=5),
    **_restrict_rows(
        "CONCATENATION",
        (*_MOVABLE, I64, BOOL),
        (),
        _require(
            lambda node: len(node.inputs) <= MAX_CONCATENATION_INPUTS,
            f"takes at most {MAX_CONCATENATION_INPUTS} inputs",
        ),
    ),
    **_restrict_rows("DYNAMIC_UPDATE_SLICE", _MOVABLE),
    **_restrict_rows("FILL", (F32, I8, I32), (), _require_constant("shapes", 0)),
    **_restrict_rows("GATHER", (F32, I8), (), _INT32_INDICES),
    **_restrict_rows(
        "GATHER_ND",
        (F32, I8),
        (),
        _INT32_INDICES,
        _require(
            lambda node: node.inputs[1].shape[-1] in range(_MAX_GATHER_ND_DEPTH + 1),
            f"indexes at most {_MAX_GATHER_ND_DEPTH} axes",
        ),
    ),
    **_restrict_rows("MIRROR_PAD", (F32, I8), max_rank=5),
    **_restrict_rows("PACK", (*_MOVABLE, I64)),
    **_restrict_rows("PAD PADV2", _MOVABLE, (), _require_constant("paddings", 1), max_rank=4),
    **_restrict_rows("REVERSE_V2", (*_MOVABLE, I64, U8, BOOL)),
    **_restrict_rows("SLICE", (*_MOVABLE, BOOL), max_rank=5),
    **_restrict_rows("SPLIT", _MOVABLE, (), _require_constant("axes", 0)),
    **_restrict_rows("SPLIT_V", _MOVABLE, (), _require_constant("axes", 2)),
    **_restrict_rows("STRIDED_SLICE", (*_MOVABLE, BOOL), (), _require_constant("bounds", 1, 2, 3), max_rank=4),
    **_restrict_rows("TRANSPOSE", (F32, I8, I16), (), _require_constant("permutations", 1), max_rank=5),
    **_restrict_rows("UNPACK", _MOVABLE),
}

_OTHERS = {
    # The kernel applies the first scale to every channel, and reports no error.
    **_restrict_rows(
        "DEQUANTIZE",
        (),
        (I8, U8, I16),
        _require(lambda node: not is_per_channel(node.inputs[0]), "takes no per-channel scales"),
    ),
    **_restrict_rows("QUANTIZE", _FLOAT, (I8, U8, I16, I32), _check_quantize),
    **_restrict_rows(f"ASSIGN_VARIABLE CALL_ONCE IF READ_VARIABLE VAR_HANDLE WHILE {CUSTOM}"),
    **_restrict_rows("INITIAL_STATE UNIDIRECTIONAL_SEQUENCE_LSTM", None, _INT8),
    **_restrict_rows("OPAQUE", None, (), _check_opaque),
    **_restrict_rows("TFLite_Detection_PostProcess", _FLOAT),
}

_SUPPORTED = _ELEMENTWISE | _LAYERS | _REDUCTIONS | _ARRAYS | _OTHERS


def _reject_op(op: Any, node: Node, version: int) -> int:
    raise DiagnosticError(f"TFLite Micro has no {op.name} kernel")


KERNELS = dict.fromkeys(LITERT_KERNELS, Kernel({}, checks_operands=False, refine_version=_reject_op)) | _SUPPORTED
