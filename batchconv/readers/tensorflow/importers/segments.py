"""Segment reductions, bincounts and histograms."""

import numpy as np

from batchconv.builder import Builder, Size
from batchconv.decompositions.scatter import bincount, count_from_ids, reduce_segments
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, Node
from batchconv.ir.types import F32, F64, FLOATS, I32, I64
from batchconv.ops.common import require_rank
from batchconv.ops.elementwise import EQUAL, SQRT
from batchconv.ops.segments import SEGMENT_MAX, SEGMENT_MIN, SEGMENT_PROD, SEGMENT_SUM, Bucketize, UnsortedSegment
from batchconv.readers.tensorflow.registry import importer

_MAX_BIN_EDGES = 1 << 16


def _register_unsorted(kind: str, op: UnsortedSegment) -> None:
    @importer(f"UnsortedSegment{kind}", f"Segment{kind}V2")
    def unsorted(b: Builder, x: Node, ids: Node, count: Node) -> Node:
        return reduce_segments(b, op, x, ids, count)


_register_unsorted("Sum", SEGMENT_SUM)
_register_unsorted("Prod", SEGMENT_PROD)
_register_unsorted("Max", SEGMENT_MAX)
_register_unsorted("Min", SEGMENT_MIN)


def _count_segment_rows(b: Builder, ids: Node, count: Size, rank: int) -> Node:
    """Return the row count of each segment, shaped to broadcast against a result of rank `rank`."""
    sizes = reduce_segments(b, SEGMENT_SUM, b.full(b.shape_of(ids), 1, I32), ids, count)
    return b.expand_dims(sizes, *range(1, rank))


def _reduce_sorted_segments(b: Builder, kind: str, x: Node, ids: Node, count: Node | None) -> Node:
    """Use the unsorted segment ops: LiteRT's SEGMENT_SUM fails if `ids` are not consecutive."""
    require_rank(ids, 1, "segment ids")
    count = count or count_from_ids(b, ids)
    op = {"Prod": SEGMENT_PROD, "Max": SEGMENT_MAX, "Min": SEGMENT_MIN}.get(kind, SEGMENT_SUM)
    result = reduce_segments(b, op, x, ids, count)
    if kind in ("Max", "Min"):
        return b.select(b.binary(EQUAL, _count_segment_rows(b, ids, count, x.rank), 0), 0, result)
    if kind in ("Mean", "SqrtN"):
        sizes = b.cast(b.maximum(_count_segment_rows(b, ids, count, x.rank), 1), x.dtype)
        return b.div(result, sizes if kind == "Mean" else b.emit(SQRT, sizes))
    return result


def _register_sorted(kind: str) -> None:
    @importer(f"Segment{kind}")
    def segments(b: Builder, x: Node, ids: Node) -> Node:
        return _reduce_sorted_segments(b, kind, x, ids, None)


def _register_sparse(kind: str) -> None:
    @importer(f"SparseSegment{kind}", f"SparseSegment{kind}WithNumSegments")
    def sparse_segments(b: Builder, x: Node, rows: Node, ids: Node, count: Node | None = None) -> Node:
        return _reduce_sorted_segments(b, kind, b.gather(x, rows), ids, count)


for _kind in ("Sum", "Mean", "Prod", "Max", "Min"):
    _register_sorted(_kind)
for _kind in ("Sum", "Mean", "SqrtN"):
    _register_sparse(_kind)


@importer("DenseBincount")
def dense_bincount(b: Builder, values: Node, size: Node, weights: Node, *, binary_output: bool = False) -> Node:
    if values.rank > 2:
        raise DiagnosticError(f"values must have at most 2 dimensions; got {values.type}")
    row_indices = b.expand_dims(b.arange(b.get_dim(values, 0) if values.rank else 0), 1)
    return bincount(b, values, size, weights, binary_output, b.get_dims(values)[:-1], row_indices)


@importer("Bincount")
def flat_bincount(b: Builder, values: Node, size: Node, weights: Node) -> Node:
    return dense_bincount(b, b.flatten(values), size, weights)


@importer("HistogramFixedWidth")
def histogram(b: Builder, values: Node, limits: Node, bins: Node, *, dtype: DType = I32) -> Node:
    """Values outside the limits count in the first and last bins."""
    low, high = (b.index(limits, 0, end) for end in (0, 1))
    offsets, width = b.flatten(b.sub(b.clamp(values, low, high), low)), b.sub(high, low)
    if width.scalar and bins.scalar in range(2, _MAX_BIN_EDGES) and (values.dtype == F32 or width.scalar < 2**24):
        ids = b.emit(Bucketize(_compute_bin_edges(width.scalar / bins.scalar, bins.scalar)), b.cast(offsets, F32))
    else:
        compute_dtype = F32 if values.dtype in FLOATS else I64
        ids = b.cast(
            b.div(b.mul(b.cast(offsets, compute_dtype), b.cast(bins, compute_dtype)), b.cast(width, compute_dtype)), I32
        )
        ids = b.minimum(ids, b.sub(bins, 1))
    return b.cast(_count_segment_rows(b, ids, bins, 1), dtype)


def _compute_bin_edges(step: float, bins: int) -> tuple[float, ...]:
    """Return the minimum float32 of each bin but the first, according to TensorFlow's double-precision division."""
    bin_indices = np.arange(1, bins)
    nearest = (bin_indices * step).astype(F32)
    return tuple(np.where(nearest.astype(F64) / step < bin_indices, np.nextafter(nearest, np.inf), nearest).tolist())
