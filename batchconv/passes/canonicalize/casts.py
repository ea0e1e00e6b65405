"""Removing casts that preserve both dtype and value."""

import numpy as np

from batchconv.builder import Builder
from batchconv.ir import DType, Node
from batchconv.ir.types import BOOL
from batchconv.ops.elementwise import Cast
from batchconv.passes.rewriter import rewrite_rule


def can_represent_dtype(wide: DType, narrow: DType) -> bool:
    """Return whether `wide` holds every value of `narrow`. `np.can_cast` alone wrongly accepts int64 to float64."""
    return narrow == BOOL or (wide.itemsize > narrow.itemsize and np.can_cast(narrow, wide))


@rewrite_rule(Cast)
def remove_trivial_cast(b: Builder, node: Node) -> Node | None:
    (inner,) = node.inputs
    if inner.dtype == node.dtype:
        return inner
    if (
        isinstance(inner.op, Cast)
        and (x := inner.inputs[0]).dtype == node.dtype
        and can_represent_dtype(inner.dtype, x.dtype)
    ):
        return x
    return None
