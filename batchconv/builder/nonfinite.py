"""Recognizes tests for NaN or infinity, whose operands the passes and the quantizer must preserve."""

import math

from batchconv.ir import Node
from batchconv.ir.types import FLOATS
from batchconv.ops.elementwise import EQUAL, GREATER, GREATER_EQUAL, LESS, LESS_EQUAL, NOT_EQUAL
from batchconv.ops.opaque import TENSOR

_COMPARISONS = {op.name for op in (EQUAL, NOT_EQUAL, LESS, LESS_EQUAL, GREATER, GREATER_EQUAL)}


def is_nonfinite_test(node: Node) -> bool:
    """Whether `node` compares a float with itself or with an infinity."""
    if node.op.name not in _COMPARISONS or node.inputs[0].dtype not in FLOATS:
        return False
    # A .tflite source is its own reference, and a suppression's default score threshold is minus infinity.
    if node.origin.op == TENSOR or "NonMaxSuppression" in node.origin.op:
        return False
    x, y = node.inputs
    return x is y or any(math.isinf(operand.scalar or 0) for operand in node.inputs)
