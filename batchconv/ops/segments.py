"""Segment reductions and bucketization."""

import math
from dataclasses import field
from typing import Any

import ml_dtypes
import numpy as np

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, Node, Op, TensorType, frozen_op
from batchconv.ir.dims import are_compatible
from batchconv.ir.options_table import OptionsTable, Vector
from batchconv.ir.traits import ScaleConstraint
from batchconv.ir.types import F32, F64, FLOATS, I32
from batchconv.ops.common import as_length, require_dtype, to_host
from gpu_kernels import Array, ArrayModule


@frozen_op
class UnsortedSegment(Op):
    """Combines the rows that have the same id, and drops those whose id is negative."""

    name: str
    function: str = field(compare=False)  # NumPy's name for it
    is_linear: bool = field(compare=False, default=False)
    scale_constraint = ScaleConstraint.UNQUANTIZED

    def get_identity(self, dtype: DType) -> Any:
        """Return the identity element for `dtype`, which is the value of an empty segment."""
        limits = ml_dtypes.finfo(dtype) if dtype in FLOATS else np.iinfo(dtype)  # type: ignore[no-untyped-call]
        return {"add": 0, "multiply": 1, "maximum": limits.min, "minimum": limits.max}[self.function]

    def infer(self, x: Node, ids: Node, count: Node) -> TensorType:
        require_dtype(ids, [I32], "segment ids")
        require_dtype(count, [I32], "number of segments")
        if x.dtype.kind in "bcO":
            raise DiagnosticError(f"operand must hold real numbers; got {x.type}")
        if (
            not are_compatible(x.shape[: ids.rank], ids.shape)
            or len(counts := count.get_elements("number of segments")) != 1
        ):
            raise DiagnosticError(
                f"segment ids {ids.type} and number of segments {count.type} do not fit data {x.type}"
            )
        return TensorType(x.dtype, (as_length(counts[0]), *x.shape[ids.rank :]))

    def evaluate(self, xp: ArrayModule, x: Array, ids: Array, count: Array) -> Array:
        x, ids, row = to_host(x), to_host(ids), x.shape[ids.ndim :]
        if x.shape[: ids.ndim] != ids.shape:
            raise ValueError(f"segment ids of shape {ids.shape} do not fit values of shape {x.shape}")
        if ids.size and int(ids.max()) >= count.item():
            raise IndexError(f"a segment id is out of range for {count.item()} segments")
        result = np.full((count.item(), math.prod(row)), self.get_identity(x.dtype), x.dtype)
        is_valid = ids.ravel() >= 0
        ufunc: np.ufunc = getattr(np, self.function)
        ufunc.at(result, ids.ravel()[is_valid], x.reshape(ids.size, math.prod(row))[is_valid])
        return result.reshape((count.item(), *row))


SEGMENT_SUM = UnsortedSegment("UNSORTED_SEGMENT_SUM", "add", is_linear=True)
SEGMENT_PROD = UnsortedSegment("UNSORTED_SEGMENT_PROD", "multiply")
SEGMENT_MAX = UnsortedSegment("UNSORTED_SEGMENT_MAX", "maximum")
SEGMENT_MIN = UnsortedSegment("UNSORTED_SEGMENT_MIN", "minimum")


@frozen_op
class Bucketize(Op):
    """The number of boundaries that are not above each element."""

    boundaries: tuple[float, ...]
    name = "BUCKETIZE"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    options_table = OptionsTable("BucketizeOptions", boundaries=Vector("boundaries"))
    decodable = False
    elementwise = discontinuous = True

    def infer(self, x: Node) -> TensorType:
        if list(self.boundaries) != sorted(self.boundaries):
            raise DiagnosticError(f"boundaries must be sorted; got {list(self.boundaries)}")
        return TensorType(I32, x.shape)

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        dtype = F64 if x.dtype == F64 else F32
        return xp.searchsorted(xp.asarray(self.boundaries, F32).astype(dtype), x.astype(dtype), "right")
