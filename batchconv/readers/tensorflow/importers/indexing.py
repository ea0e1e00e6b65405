"""Gathering, scattering and searching by coordinates."""

from batchconv.builder import Builder
from batchconv.decompositions.scatter import count_from_ids, find_last_updates, scatter
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, Node
from batchconv.ir.types import BOOL, I32
from batchconv.ops.common import require_rank
from batchconv.ops.elementwise import EQUAL, LESS, LESS_EQUAL, NOT_EQUAL, Binary
from batchconv.ops.indexing import DynamicUpdateSlice, Unique, Where, get_index_depth
from batchconv.ops.reduce import REDUCE_ALL, SUM
from batchconv.ops.segments import Bucketize
from batchconv.readers.tensorflow.importers.slicing import validate_result_count
from batchconv.readers.tensorflow.registry import importer

_MAX_LINEAR_SEARCH_LENGTH = 64


def _check_policy(bad_indices_policy: str) -> None:
    if bad_indices_policy not in ("", "DEFAULT", "ERROR"):
        raise DiagnosticError(
            f"bad_indices_policy={bad_indices_policy!r} is not supported: LiteRT fails on an out-of-range index"
        )


@importer("GatherNd", "ResourceGatherNd")
def gather_nd(b: Builder, x: Node, indices: Node, *, bad_indices_policy: str = "") -> Node:
    _check_policy(bad_indices_policy)
    if not get_index_depth(indices, x.rank):
        return b.broadcast_to(x, [*b.get_dims(indices)[:-1], *b.get_dims(x)])
    return b.gather_nd(x, indices)


@importer("ScatterNd")
def scatter_nd(b: Builder, indices: Node, updates: Node, shape: Node, *, bad_indices_policy: str = "") -> Node:
    _check_policy(bad_indices_policy)
    return b.scatter_nd(_as_rows(b, indices), updates, shape)


def _as_rows(b: Builder, indices: Node) -> Node:
    """Expand rank-1 `indices` to [n, 1]: TensorFlow's scatters interpret a vector as indices into axis 0."""
    return b.expand_dims(indices, 1) if indices.rank == 1 else indices


def _register_scatter(mode: str, *names: str) -> None:
    @importer(*names)
    def tensor_scatter(b: Builder, x: Node, indices: Node, updates: Node, *, bad_indices_policy: str = "") -> Node:
        _check_policy(bad_indices_policy)
        return scatter(b, mode, x, _as_rows(b, indices), updates)


_register_scatter("update", "TensorScatterUpdate", "InplaceUpdate")
_register_scatter("add", "TensorScatterAdd", "InplaceAdd", "ScatterNdNonAliasingAdd")
_register_scatter("sub", "TensorScatterSub", "InplaceSub")
_register_scatter("min", "TensorScatterMin")
_register_scatter("max", "TensorScatterMax")


@importer("XlaDynamicUpdateSlice")
def dynamic_update_slice(b: Builder, x: Node, update: Node, start: Node) -> Node:
    return b.emit(DynamicUpdateSlice(), x, update, b.to_int32(start)) if x.rank else update


@importer("InvertPermutation")
def invert_permutation(b: Builder, x: Node) -> Node:
    require_rank(x, 1, "operand")
    return b.cast(find_last_updates(b, b.to_int32(x), b.get_dim(x, 0)), x.dtype)


@importer("Where")
def where(b: Builder, x: Node) -> Node:
    return b.emit(
        Where(), x if x.dtype == BOOL or b.target.supports_dtype(Where(), x.dtype) else b.binary(NOT_EQUAL, x, 0)
    )


def _find_true_indices(b: Builder, mask: Node) -> Node:
    return b.flatten(b.emit(Where(), mask))


@importer("Unique", "UniqueV2", outputs=("y", "idx"))
def unique(b: Builder, x: Node, axis: Node | None = None, *, out_idx: DType = I32) -> list[Node]:
    if x.rank != 1:
        raise DiagnosticError(f"the input must have rank 1 for LiteRT's UNIQUE; got {x.type}")
    return b.emit_results(Unique(out_idx), x)


@importer("UniqueWithCounts", "UniqueWithCountsV2", outputs=("y", "idx", "count"))
def unique_with_counts(b: Builder, x: Node, axis: Node | None = None, *, out_idx: DType = I32) -> list[Node]:
    values, inverse_indices = unique(b, x, out_idx=I32)
    counts = b.scatter_nd(b.expand_dims(inverse_indices, 1), b.full(b.shape_of(x), 1, out_idx), b.shape_of(values))
    return [values, b.cast(inverse_indices, out_idx), counts]


@importer("ListDiff", outputs=("out", "idx"))
def list_diff(b: Builder, x: Node, y: Node, *, out_idx: DType = I32) -> list[Node]:
    require_rank(x, 1, "operand")
    retained_indices = _find_true_indices(b, b.reduce(REDUCE_ALL, b.emit(NOT_EQUAL, b.expand_dims(x, 1), y), [1]))
    return [b.gather(x, retained_indices), b.cast(retained_indices, out_idx)]


@importer("DynamicPartition")
def dynamic_partition(b: Builder, x: Node, partitions: Node, *, num_partitions: int) -> list[Node]:
    rows, partition_ids = b.flatten(x, partitions.rank), b.flatten(partitions)
    return [
        b.gather(rows, _find_true_indices(b, b.binary(EQUAL, partition_ids, n)))
        for n in range(validate_result_count(num_partitions))
    ]


@importer("DynamicStitch", "ParallelDynamicStitch")
def dynamic_stitch(b: Builder, first: Node, second: Node, *rest: Node) -> Node:
    operands = [first, second, *rest]
    indices, parts = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    positions = b.concat([b.flatten(x) for x in indices])
    rows = b.concat([b.flatten(part, x.rank) for x, part in zip(indices, parts)])
    return b.gather(rows, find_last_updates(b, positions, count_from_ids(b, positions)))


@importer("Bucketize", any_rank=True)
def bucketize(b: Builder, x: Node, *, boundaries: tuple[float, ...]) -> Node:
    return b.emit(Bucketize(boundaries), x) if boundaries else b.full(b.shape_of(x), 0, I32)


def _search_sorted(b: Builder, ordered: Node, values: Node, precedes: Binary, dtype: DType) -> Node:
    """Count, for each element of `values`, the elements that precede it in the same row of `ordered`."""
    for operand in (ordered, values):
        require_rank(operand, 2, "operands")
    if not isinstance(length := ordered.shape[1], int) or length <= _MAX_LINEAR_SEARCH_LENGTH:
        return b.reduce(SUM, b.cast(b.emit(precedes, b.expand_dims(ordered, 1), b.expand_dims(values, 2)), dtype), [2])
    count = b.full(b.shape_of(values), 0, I32)
    for power in reversed(range(length.bit_length())):
        candidate = b.minimum(b.add(count, 1 << power), length)
        count = b.select(
            b.emit(precedes, b.gather(ordered, b.sub(candidate, 1), 1, batch_dims=1), values), candidate, count
        )
    return b.cast(count, dtype)


@importer("LowerBound")
def lower_bound(b: Builder, ordered: Node, values: Node, *, out_type: DType = I32) -> Node:
    return _search_sorted(b, ordered, values, LESS, out_type)


@importer("UpperBound")
def upper_bound(b: Builder, ordered: Node, values: Node, *, out_type: DType = I32) -> Node:
    return _search_sorted(b, ordered, values, LESS_EQUAL, out_type)
