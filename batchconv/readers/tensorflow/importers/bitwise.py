"""Bitwise ops and bitcasts."""

import numpy as np

from batchconv.builder import Builder
from batchconv.decompositions import integer_arithmetic
from batchconv.ir import DType, Node
from batchconv.ops.elementwise import BITWISE_XOR, RIGHT_SHIFT
from batchconv.ops.shape import Bitcast
from batchconv.readers.tensorflow.registry import importer, register_one_to_one

register_one_to_one(2, {"BitwiseXor": BITWISE_XOR, "RightShift": RIGHT_SHIFT})
importer("BitwiseAnd", any_rank=True)(integer_arithmetic.bitwise_and)
importer("BitwiseOr", any_rank=True)(integer_arithmetic.bitwise_or)


@importer("Invert", any_rank=True)
def invert(b: Builder, x: Node) -> Node:
    return b.emit(BITWISE_XOR, x, b.const(np.array(-1).astype(x.dtype)))


@importer("LeftShift")
def left_shift(b: Builder, x: Node, y: Node) -> Node:
    return b.mul(x, integer_arithmetic.emit_power_of_two(b, y, 8 * x.dtype.itemsize - 1))


@importer("Bitcast", any_rank=True)
def bitcast(b: Builder, x: Node, *, type: DType) -> Node:
    return x if x.dtype == type else b.emit(Bitcast(type), x)
