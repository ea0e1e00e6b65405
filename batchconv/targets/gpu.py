"""LiteRT's GPU accelerator, which an application can apply to any LiteRT file.

The conditions were measured with one-operator models on the WebGPU accelerator of LiteRT 2.5.1.
"""

from dataclasses import replace

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, Node, Op
from batchconv.ir.dims import is_static
from batchconv.ir.types import BOOL, F16, F32, I8, I16, I32, U8, get_dtype_name
from batchconv.ops.concatenation import MirrorPad, Pad
from batchconv.ops.elementwise import PRELU, Binary
from batchconv.ops.indexing import DynamicUpdateSlice
from batchconv.ops.linear import BatchMatMul, Softmax
from batchconv.ops.reduce import ArgMax, TopK
from batchconv.ops.sequence import Cumsum
from batchconv.ops.slicing import Gather, Slice, StridedSlice
from batchconv.targets.litert import LITERT

MAX_RANK = 4
VECTOR_WIDTH = 4  # the last axis is stored in groups of this many elements

DTYPES = frozenset({BOOL, F16, F32, I8, I16, I32, U8})
_OP_NAMES = frozenset(
    """ABS ADD ARG_MAX ATAN2 AVERAGE_POOL_2D BATCH_MATMUL BITCAST BITWISE_XOR CAST CEIL CONCATENATION CONV_2D COPY COS
    CUMSUM DEPTH_TO_SPACE DEPTHWISE_CONV_2D DEQUANTIZE DIV DYNAMIC_UPDATE_SLICE ELU EMBEDDING_LOOKUP EQUAL EXP FLOOR
    FLOOR_DIV FLOOR_MOD FULLY_CONNECTED GATHER GELU GREATER GREATER_EQUAL HARD_SWISH LEAKY_RELU LESS LESS_EQUAL LOG
    LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC MAX_POOL_2D MAXIMUM MEAN MINIMUM MIRROR_PAD MUL NEG NOT_EQUAL ONE_HOT
    PACK PAD PADV2 POW PRELU QUANTIZE REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD RELU RELU6 RELU_0_TO_1
    RELU_N1_TO_1 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 RIGHT_SHIFT ROUND RSQRT SELECT_V2 SIGN SIN
    SLICE SOFTMAX SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE SQUARED_DIFFERENCE STRIDED_SLICE SUB SUM TANH TILE TOPK_V2
    TRANSPOSE TRANSPOSE_CONV UNPACK""".split()  # noqa: SIM905
)
# These are decomposed into delegated operators, because they would split the model into partitions.
_DECOMPOSED_OP_NAMES = ("AudioSpectrogram", "FAKE_QUANT", "Mfcc")


def get_fallback_reason(node: Node) -> str | None:
    """Return why the accelerator leaves `node` to the CPU, or None if it accepts `node`."""
    if node.op.name not in _OP_NAMES:
        return "the accelerator has no kernel for this operator"
    for x in (node, *node.inputs):
        if x.is_constant or (x is node and node.op.name in ("SPLIT", "SPLIT_V", "TOPK_V2", "UNPACK")):
            continue
        if x.dtype not in DTYPES:
            return f"the accelerator has no {get_dtype_name(x.dtype)} tensors"
        if len(x.shape) > MAX_RANK:
            return f"rank {x.rank} is above {MAX_RANK}"
    return _check_operands(node)


def has_incorrect_kernel(node: Node) -> bool:
    """Return whether the accelerator accepts the ARG_MAX, TOPK_V2 or CUMSUM `node` and can compute it incorrectly."""
    if not isinstance(op := node.op, ArgMax | TopK | Cumsum):
        return False
    x, parameter = node.inputs
    if not 0 < x.rank <= MAX_RANK or x.dtype not in DTYPES or not (isinstance(op, TopK) or parameter.is_constant):
        return False
    if isinstance(op, Cumsum):
        return op.exclusive or op.reverse
    if isinstance(op, ArgMax) and (get_fallback_reason(node) or parameter.scalar not in (-1, x.rank - 1)):
        return False
    return not isinstance(length := x.shape[-1], int) or length % VECTOR_WIDTH != 0


def has_runtime_scalar(node: Node) -> bool:
    """Return whether `node` broadcasts an operand of rank 0 that is not constant."""
    return bool(node.shape) and any(not x.shape and not x.is_constant for x in node.inputs)


def _check_operands(node: Node) -> str | None:
    match node:
        case Node(op, [x, alpha]) if op.name == PRELU.name:
            if x.rank < 2 or alpha.rank in (0, 2):
                return f"alpha of rank {alpha.rank} is not supported for an input of rank {x.rank}"
        case Node(Binary()) if has_runtime_scalar(node):
            return "an operand is a run-time scalar"
        case Node(Gather(), [_, indices]) if indices.rank != 1:
            return f"indices have rank {indices.rank}, not 1"
        case Node(Slice() | StridedSlice() | Pad() | MirrorPad(), [_, *parameters]) if not all(
            x.is_constant for x in parameters
        ):
            return "the bounds are not constant"
        case Node(StridedSlice(shrink_mask=shrink_mask), [*_, strides]):
            if shrink_mask or min(strides.ints or (), default=1) < 0:
                return "the slice removes or reverses an axis"
        case Node(Pad()) if node.rank < 3:
            return f"rank {node.rank} is below 3"
        case Node(MirrorPad(symmetric=True)):
            return "symmetric padding is not supported"
        case Node(Softmax(beta)) if beta != 1:
            return f"beta is {beta}, not 1"
        case Node(DynamicUpdateSlice(), [*_, start]) if start.is_constant:
            return "the start indices are constant"
        case Node(BatchMatMul(), [x, y]):
            if x.is_constant:
                return "the first operand is constant"
            if y.rank > 2 and x.shape[:-2] != y.shape[:-2]:
                return f"the batch dimensions {x.shape[:-2]} and {y.shape[:-2]} differ"
    return None


class DataDependentShapeRestriction:
    """One tensor whose size depends on run-time values fails the compilation of the whole model."""

    def check_node(self, node: Node, version: int) -> None:
        if node.op.name == "HASHTABLE":
            raise DiagnosticError(
                "the GPU accelerator rejects a model with a hash table, whose handle is a dynamic tensor",
                "Cut the graph after the lookup with the inputs option, or use target='cpu'.",
            )
        if not all(is_static(type.shape) for type in node.type.results or (node.type,)):
            raise DiagnosticError(
                f"the GPU accelerator needs static shapes, but the size of {node.op.name}'s result depends on values",
                "Cut the graph before this op with the outputs option, or use target='cpu'.",
            )

    def allows_dtype(self, op: Op, dtype: DType, version: int) -> bool:
        return True

    def limit_rank(self, node: Node, max_rank: int) -> int:
        return max_rank


GPU = replace(
    LITERT,
    restrictions=(DataDependentShapeRestriction(),),
    kernels={**LITERT.kernels, **{name: LITERT.kernels[name]._replace(dtypes={}) for name in _DECOMPOSED_OP_NAMES}},
    supports_dynamic_shapes=False,
    supports_int64=False,
    supports_control_flow=False,
    recurrent_form="unrolled",
    supports_variable_tensors=False,
    accelerator="GPU",
    get_fallback_reason=get_fallback_reason,
    delegates_one_partition=True,
)
