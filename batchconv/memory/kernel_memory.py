"""What Micro's reference kernels allocate for an operator, with 64-bit pointers. 32-bit processors need less."""

from batchconv.ir import Node
from batchconv.ir.types import I16
from batchconv.memory.tensors import align_size, compute_size, count_elements, get_result_types, get_stored_shape
from batchconv.ops.detection import DetectionPostProcess

# The parsed options and the kernel's own state, which do not depend on the operands.
_STATE_SIZES = {
    code: size
    for size, codes in {
        0: "SLICE TRANSPOSE FILL BROADCAST_TO INITIAL_STATE EXPAND_DIMS REVERSE_V2 LOGICAL_AND LOGICAL_OR MAXIMUM "
        "MINIMUM NEG EXP LOG SIN COS SQRT SQUARE FLOOR CEIL ROUND FLOOR_MOD",
        16: "CAST PACK UNPACK SPLIT SPLIT_V ARG_MAX ARG_MIN LOGISTIC TANH RELU6 SELECT_V2 RESIZE_BILINEAR "
        "RESIZE_NEAREST_NEIGHBOR",
        32: "QUANTIZE DEQUANTIZE RELU ABS RSQRT PRELU LESS LESS_EQUAL GREATER GREATER_EQUAL EQUAL NOT_EQUAL",
        48: "RESHAPE GATHER DIV LEAKY_RELU DEPTH_TO_SPACE SPACE_TO_DEPTH",
        64: "MUL PAD PADV2 MEAN SUM REDUCE_MAX REDUCE_MIN",
        80: "ADD SUB AVERAGE_POOL_2D MAX_POOL_2D",
        96: "SOFTMAX CONCATENATION",
        112: "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED",
        128: "STRIDED_SLICE",
        256: "ELU",
        768: "UNIDIRECTIONAL_SEQUENCE_LSTM",
    }.items()
    for code in codes.split()
}
_DEFAULT_STATE_SIZE = 160
_INT16_TABLE_SIZE = align_size(513 * 2)
_REDUCTIONS = frozenset({"MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ALL"})


def compute_state_size(node: Node, code: str) -> int:
    """Return the persistent bytes of the operator `node`, whose operator code is `code`."""
    size = _STATE_SIZES.get(code, _DEFAULT_STATE_SIZE)
    match code:
        case (
            "CONV_2D" | "DEPTHWISE_CONV_2D" | "TRANSPOSE_CONV"
        ):  # a multiplier and a shift per channel, even for floats
            size += 2 * align_size(4 * get_stored_shape(get_result_types(node)[0])[-1])
        case "FULLY_CONNECTED" if (quant := node.inputs[1].type.quant) and len(quant.scales) > 1:
            size += 2 * align_size(4 * len(quant.scales))
        case "BATCH_MATMUL":  # transposed copies of the operands
            fields = node.op.encode().fields
            for operand, is_copied in zip(node.inputs, (fields.get("adjX"), not fields.get("adjY"))):
                size += compute_size(operand.type) + 64 if is_copied else 0
        case "SOFTMAX" if node.inputs[0].dtype == I16:
            size += 2 * _INT16_TABLE_SIZE
    return size


def list_scratch_sizes(node: Node, code: str) -> list[int]:
    """Return the sizes of the buffers that the operator `node` needs only while it runs."""
    inputs = [operand.type for operand in node.inputs]
    match code:
        case _ if code in _REDUCTIONS:
            sizes = [4 * len(inputs[0].shape), 4 * count_elements(inputs[1])]
            if inputs[0].quant and code in ("MEAN", "SUM"):
                sizes.append(4 * count_elements(get_result_types(node)[0]))
            return sizes
        case "ADD_N":
            return [8 * len(inputs)]
        case "MIRROR_PAD":
            return [4 * len(inputs[0].shape)] * 2
        case "TRANSPOSE_CONV" if (result := get_result_types(node)[0]).quant:
            accumulator_size = 4 * result.dtype.itemsize
            return [accumulator_size * count_elements(result), 8 * get_stored_shape(result)[-1]]
        case "UNIDIRECTIONAL_SEQUENCE_LSTM":  # four copies of the cell state
            return [compute_size(inputs[19])] * 4
        case "SVDF":
            return [4 * get_stored_shape(inputs[0])[0] * get_stored_shape(inputs[1])[0]] * 2
        case "TFLite_Detection_PostProcess" if isinstance(op := node.op, DetectionPostProcess):
            box_count, limit = get_stored_shape(inputs[0])[1], op.max_detections
            words_per_box = [4, 1, 1, 1, limit, limit, limit, max(op.num_classes, limit), min(box_count, limit)]
            return [box_count, 4 * count_elements(inputs[1]), *(4 * box_count * count for count in words_per_box)]
    return []
