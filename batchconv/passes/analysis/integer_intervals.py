"""Interval analysis of integer tensors."""

import itertools
import math
import operator

from batchconv.ir import Node
from batchconv.ir.dims import is_static
from batchconv.ir.types import BOOL
from batchconv.ops import elementwise as ops
from batchconv.ops.reduce import REDUCE_MAX, REDUCE_MIN, SUM, ArgMax

type Bounds = tuple[int, int]  # inclusive

INT32_BOUNDS = (-(2**31), 2**31 - 1)
MAX_SEARCH_DEPTH = 6
RING_OPS = {ops.ADD.name: operator.add, ops.SUB.name: operator.sub, ops.MUL.name: operator.mul}
_SELECTING_OPS = {op.name for op in (ops.MAXIMUM, ops.MINIMUM, REDUCE_MAX, REDUCE_MIN)}


def compute_bounds(node: Node, depth: int = MAX_SEARCH_DEPTH) -> Bounds:
    """Return bounds on the values of the integer or bool `node`."""
    bit_count = 8 * node.dtype.itemsize
    limits = (-(1 << bit_count - 1), (1 << bit_count - 1) - 1) if node.dtype.kind == "i" else (0, (1 << bit_count) - 1)
    if node.dtype == BOOL:
        return 0, 1
    if (value := node.value) is not None:
        return (int(value.min()), int(value.max())) if value.size else (0, 0)
    bounds = propagate_bounds(node.producer, depth - 1) if depth else None
    return bounds if bounds and limits[0] <= bounds[0] and bounds[1] <= limits[1] else limits  # it may wrap around


def propagate_bounds(node: Node, depth: int) -> Bounds | None:
    op = node.op
    operands = node.inputs[op.data_operands]
    if isinstance(op, ArgMax):
        return 0, max(operands[0].shape, default=0) if is_static(operands[0].shape) else INT32_BOUNDS[1]
    if not operands or any(x.dtype.kind not in "biu" for x in operands) or getattr(op, "activation", None):
        return None
    if op.moves_data or op.name in _SELECTING_OPS or isinstance(op, ops.Cast):
        if 0 in operands[0].shape:
            return None  # a reduction of no elements gives the limit of the dtype
        values = [bound for x in operands for bound in compute_bounds(x, depth)]
        values += [0] * op.moves_data  # padding
    elif op.name in RING_OPS:
        corners = itertools.product(*(compute_bounds(x, depth) for x in operands))
        values = list(itertools.starmap(RING_OPS[op.name], corners))
    elif op.name == SUM.name and is_static(operands[0].shape):
        values = [0, *(bound * math.prod(operands[0].shape) for bound in compute_bounds(operands[0], depth))]
    elif op.name in (ops.FLOOR_DIV.name, ops.FLOOR_MOD.name) and compute_bounds(operands[1], depth)[0] > 0:
        values = [0, *compute_bounds(operands[op.name == ops.FLOOR_MOD.name], depth)]
    else:
        return None
    return min(values), max(values)
