"""Propagates known elements of small integer tensors, so that shape arithmetic folds with a dynamic batch size."""

import math
from typing import Any

import numpy as np

from batchconv.ir import Dim, Node, SymbolicDim
from batchconv.ir.dims import divide, is_static
from batchconv.ir.types import INDEX_TYPES
from batchconv.ops.elementwise import ADD, DIV, FLOOR_DIV, FLOOR_MOD, MUL, SUB, Binary, Cast
from batchconv.ops.reduce import REDUCE_PROD, Reduce
from batchconv.ops.shape import ShapeOf
from gpu_kernels import HostArray

_MAX_ELEMENTS = 64


def infer_symbolic_value(node: Node) -> HostArray | None:
    """Return the value for `Node.symbolic_value`, or None if no element is known."""
    if not _is_small_index_tensor(node):
        return None
    producer = node.producer
    op, inputs = producer.op, producer.inputs
    if isinstance(op, ShapeOf):
        return np.array(inputs[0].shape, object)
    data = inputs[op.data_operands]
    if not all(map(_is_small_index_tensor, data)) or not any(
        x.symbolic_value is not None or x.is_constant for x in data
    ):
        return None
    if not all(x.is_constant or x in data for x in inputs):
        return None
    arrays = [
        _to_object_array(x) if position in range(len(inputs))[op.data_operands] else x.value
        for position, x in enumerate(inputs)
    ]
    if any(array is None for array in arrays):
        return None
    result = _evaluate_symbolically(producer, arrays)
    if result is not None and producer is not node:
        result = node.op.evaluate(np, result)
    return None if result is None else np.asarray(result, object)


def compute_static_difference(x: Dim | None, y: Dim | None) -> int | None:
    """Return `x - y` if it is the same integer for all values of the symbolic dimensions, and otherwise None."""
    if isinstance(x, int) and isinstance(y, int):
        return x - y
    if not isinstance(y, SymbolicDim):
        return None
    for expression, result in y.symbols[0].derived.items():
        match expression:
            case ("add", (base, int(number))) if result == x and base == y:
                return number
    return 0 if x == y else None


def _is_small_index_tensor(node: Node) -> bool:
    is_index_tensor = node.dtype in INDEX_TYPES and node.type.ranked and not node.type.quant
    return is_index_tensor and is_static(node.shape) and math.prod(node.shape) <= _MAX_ELEMENTS


def _to_object_array(node: Node) -> HostArray:
    assert is_static(node.shape)
    return np.array(node.get_elements("value"), object).reshape(node.shape)


def _evaluate_symbolically(node: Node, arrays: list[Any]) -> Any:
    match node.op:
        case Cast():
            return arrays[0]
        case Binary(name, activation=None) if name in (ADD.name, SUB.name, MUL.name, FLOOR_DIV.name, DIV.name):
            return np.frompyfunc(lambda x, y: _apply_arithmetic(name, x, y), 2, 1)(*arrays)
        case Binary(FLOOR_MOD.name):
            return np.frompyfunc(_compute_remainder, 2, 1)(*arrays)
        case Reduce(REDUCE_PROD.name) if all(dim == 1 for dim in node.shape):
            total: Dim | None = 1
            for element in arrays[0].flat:
                total = _apply_arithmetic(MUL.name, total, element)
            return np.full([1] * node.rank, total, object)
        case op if op.moves_data:
            try:
                return op.evaluate(np, *arrays)
            except (IndexError, ValueError):  # it fails at run time too, if it is ever reached
                return None
    return None


def _apply_arithmetic(name: str, x: Dim | None, y: Dim | None) -> Dim | None:
    if x is None or y is None:
        return None
    if isinstance(x, int) and isinstance(y, int):
        if name in (DIV.name, FLOOR_DIV.name):
            return x // y if x >= 0 and y > 0 else None
        return x + y if name == ADD.name else x - y if name == SUB.name else x * y
    if any(isinstance(operand, int) and operand < 0 for operand in (x, y)):
        return None  # a dimension is never negative, and this might be
    if name == SUB.name:
        return 0 if x == y else x if y == 0 else None
    if name in (DIV.name, FLOOR_DIV.name):
        is_divisible = isinstance(x, SymbolicDim) and isinstance(y, int) and y > 0 and x.coefficient % y == 0
        return divide(x, y) if is_divisible else None
    return x + y if name == ADD.name else x * y


def _compute_remainder(x: Dim | None, y: Dim | None) -> Dim | None:
    """Return `x % y`. For positive `y` the result is non-negative for any `x`, so it is a valid dimension."""
    if not isinstance(y, int) or y <= 0:
        return None
    return x % y if isinstance(x, int) else 0 if y == 1 else SymbolicDim.create()
