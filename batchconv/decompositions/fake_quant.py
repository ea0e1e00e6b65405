"""FakeQuant as float arithmetic."""

import numpy as np

from batchconv.builder.array_builder import Builder
from batchconv.ir import Node
from batchconv.ops.elementwise import FLOOR, ROUND
from batchconv.ops.quantization import FakeQuant


def emit_fake_quant(b: Builder, op: FakeQuant, x: Node) -> Node:
    scales, lowest, highest = map(b.const, op.get_parameter_arrays(np, x.rank))
    levels = b.minimum(b.maximum(b.div(x, scales), lowest), highest)
    return b.mul(b.emit(ROUND, levels) if op.half_to_even else b.emit(FLOOR, b.add(levels, 0.5)), scales)
