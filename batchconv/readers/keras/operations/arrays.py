"""Array functions common to Keras 3 and TensorFlow. Operands may be Python values."""

import itertools
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchconv.builder import Builder
from batchconv.decompositions.einsum import einsum
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, Node
from batchconv.ir.dims import normalize_axis
from batchconv.ir.types import BOOL, F32
from batchconv.ops import elementwise as ops
from batchconv.ops.linear import BatchMatMul
from batchconv.ops.reduce import MEAN, REDUCE_MAX, SUM, Reduce
from batchconv.readers.keras.formulas import (
    cast_to_float,
    compute_moments,
    promote_operands,
    repeat_elements,
    resolve_axes,
    to_node,
)
from batchconv.readers.keras.operations.node_defs import emit_tf_op
from batchconv.readers.keras.registry import to_list

Function = Callable[..., Any]


def parse_dtype(name: Any) -> DType:
    return np.dtype(str(name))


def make_unary(op: str, floats: bool = True) -> Function:
    return lambda b, x: emit_tf_op(b, op, cast_to_float(b, x) if floats else x)


def apply_binary(b: Builder, op: str, x: Any, y: Any) -> Node:
    x, y = promote_operands(b, x, y)
    if op in ("RealDiv", "DivNoNan", "Atan2"):
        x, y = cast_to_float(b, x), cast_to_float(b, y)
    elif op.startswith("Logical"):
        x, y = b.cast(x, BOOL), b.cast(y, BOOL)
    result: Node = emit_tf_op(b, op, x, y)
    return result


def make_reduction(op: Reduce) -> Function:
    def apply(b: Builder, x: Any, axis: Any = None, keepdims: bool = False) -> Node:
        x = to_node(b, x)
        x = b.cast(x, BOOL) if op.function in ("any", "all") else x
        return b.reduce(op, x, axes, keepdims) if (axes := resolve_axes(x, axis)) else x

    return apply


def reduce_variance(b: Builder, x: Node, axis: Any = None, keepdims: bool = False) -> Node:
    result = compute_moments(b, cast_to_float(b, x), axes := resolve_axes(x, axis))[1]
    return result if keepdims else b.squeeze(result, *axes)


def reduce_std(b: Builder, x: Node, axis: Any = None, keepdims: bool = False) -> Node:
    return b.emit(ops.SQRT, reduce_variance(b, x, axis, keepdims))


def reduce_mean(b: Builder, x: Node, axis: Any = None, keepdims: bool = False) -> Node:
    return b.reduce(MEAN, cast_to_float(b, x), resolve_axes(x, axis), keepdims)


def log_sum_exp(b: Builder, x: Node, axis: Any = None, keepdims: bool = False) -> Node:
    x = cast_to_float(b, x)
    maximum = b.reduce(REDUCE_MAX, x, axes := resolve_axes(x, axis), keep_dims=True)
    maximum = b.minimum(b.maximum(maximum, float(np.finfo(F32).min)), float(np.finfo(F32).max))
    total = b.add(b.emit(ops.LOG, b.reduce(SUM, b.emit(ops.EXP, b.sub(x, maximum)), axes, keep_dims=True)), maximum)
    return total if keepdims else b.squeeze(total, *axes)


def clip(b: Builder, x: Node, low: Any, high: Any) -> Node:
    x, low, high = promote_operands(b, x, low, high)
    return b.maximum(b.minimum(x, high), low)


def where(b: Builder, condition: Any, x: Any, y: Any) -> Node:
    return b.select(b.cast(to_node(b, condition), BOOL), *promote_operands(b, x, y))


def matmul(b: Builder, x: Any, y: Any, transpose_x: bool = False, transpose_y: bool = False) -> Node:
    x, y = promote_operands(b, x, y)
    if min(x.rank, y.rank) > 1:
        return b.emit(BatchMatMul(transpose_x, transpose_y), x, y)
    return einsum(b, "...i,i->..." if y.rank == 1 else "i,...io->...o", x, y)


def tensordot(b: Builder, x: Any, y: Any, axes: Any = 2) -> Node:
    x, y = promote_operands(b, x, y)
    x_axes, y_axes = (range(x.rank - axes, x.rank), range(axes)) if isinstance(axes, int) else map(to_list, axes)
    left, right = string.ascii_lowercase[: x.rank], list(string.ascii_uppercase[: y.rank])
    for x_axis, y_axis in zip(x_axes, y_axes, strict=True):
        right[y_axis] = left[x_axis]
    free = [label for label in (*left, *right) if (label in left) != (label in right)]
    return einsum(b, f"{left},{''.join(right)}->{''.join(free)}", x, y)


def reshape(b: Builder, x: Node, shape: Any) -> Node:
    return b.reshape(x, to_node(b, shape if isinstance(shape, Node) else to_list(shape)) if shape != [] else [])


def transpose(b: Builder, x: Node, axes: Any = None) -> Node:
    return b.transpose(x, range(x.rank)[::-1] if axes is None else [normalize_axis(axis, x.rank) for axis in axes])


def squeeze(b: Builder, x: Node, axis: Any = None) -> Node:
    result: Node = emit_tf_op(b, "Squeeze", x, squeeze_dims=() if axis is None else tuple(to_list(axis)))
    return result


def split(b: Builder, x: Node, sections: Any, axis: int = 0) -> Any:
    """Split `x` along `axis`. `sections` is the number of equal parts, or the size of each part."""
    if isinstance(sections, int):
        return emit_tf_op(b, "Split", axis, x, num_split=sections)
    return emit_tf_op(b, "SplitV", x, sections, axis, num_split=len(to_node(b, sections).get_elements("sizes")))


def split_at(b: Builder, x: Node, positions: Sequence[int], axis: int) -> list[Node]:
    return [b.narrow(x, axis, start, stop) for start, stop in itertools.pairwise([None, *positions, None])]


def unstack(b: Builder, x: Node, num: int | None = None, axis: int = 0) -> Any:
    if not isinstance(count := num or x.shape[axis], int):
        raise DiagnosticError(f"the length of axis {axis} of {x.type} must be known")
    return emit_tf_op(b, "Unpack", x, num=count, axis=axis)


def repeat(b: Builder, x: Node, repeats: Any, axis: int | None = None) -> Node:
    x, axis = (b.reshape(x, [-1]), 0) if axis is None else (x, axis)
    if len(counts := to_node(b, repeats).require_ints("repeats")) == 1:
        return repeat_elements(b, x, counts[0], axis)
    return b.gather(x, np.repeat(np.arange(len(counts)), counts).tolist(), axis)


def pad(b: Builder, x: Node, paddings: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    if mode.lower() != "constant":
        return emit_tf_op(b, "MirrorPad", x, paddings, mode=mode.upper())
    if (value := b.cast(to_node(b, constant_values, x.dtype), x.dtype)).scalar == 0:
        return emit_tf_op(b, "Pad", x, paddings)
    return emit_tf_op(b, "PadV2", x, paddings, value)


def make_full_like(value: float) -> Function:
    return lambda b, x, dtype=None: b.full(b.shape_of(x), value, parse_dtype(dtype) if dtype else x.dtype)


def get_item(b: Builder, x: Node, key: Any) -> Any:
    """Index `x` with `key`, by the rules of NumPy's basic indexing."""
    bounds: list[list[Any]] = []
    masks = dict.fromkeys(("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"), 0)
    for position, entry in enumerate(to_list(key)):
        if isinstance(entry, dict):
            entry = slice(entry["start"], entry["stop"], entry["step"])
        if isinstance(entry, slice):
            flags = {"begin_mask": entry.start is None, "end_mask": entry.stop is None}
            bounds.append([entry.start or 0, entry.stop or 0, entry.step or 1])
        elif entry is None or entry is ...:
            flags = {"new_axis_mask" if entry is None else "ellipsis_mask": True}
            bounds.append([0, 0, 1])
        elif (index := to_node(b, entry)).rank == 0 and index.dtype.kind in "iu":
            flags = {"shrink_axis_mask": True}
            bounds.append([index, b.add(index, 1), 1])
        else:
            raise DiagnosticError(f"index {position} must be a slice or an integer scalar; got {index.type}")
        for name, flag in flags.items():
            masks[name] |= flag << position
    return emit_tf_op(b, "StridedSlice", x, *map(list, zip(*bounds)), **masks)
