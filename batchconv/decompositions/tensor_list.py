"""Lists of tensors, such as TensorFlow's TensorList and TensorArray, as dense tensors."""

from collections.abc import Sequence
from dataclasses import replace

from batchconv.builder.array_builder import Builder, Size
from batchconv.decompositions.scatter import scatter
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Dim, DType, Node
from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.ir.types import I32
from batchconv.ops.common import require_ranked
from batchconv.ops.elementwise import LESS
from batchconv.ops.indexing import DynamicUpdateSlice, Where
from batchconv.ops.reduce import REDUCE_MAX
from batchconv.ops.sequence import Cumsum
from batchconv.ops.shape import Range

type ElementShape = tuple[Size | None, ...] | None  # None: an unspecified dimension or rank

_UNWRITTEN = -1  # in `shapes`; as a slice size, it selects the whole axis


@fast_dataclass(eq=False)
class UnallocatedList:
    """A list to which nothing was written, so its element shape may still be unspecified."""

    dtype: DType
    length: Size
    declared: ElementShape = None


@fast_dataclass(eq=False)
class DenseList:
    """`items` stacks the elements. Unless they are known to have one shape, they are padded and `shapes` has each."""

    items: Node
    shapes: Node | None = None
    declared: ElementShape = None


TensorList = UnallocatedList | DenseList  # no `type` statement, which `isinstance` does not take


def get_length(b: Builder, tensors: TensorList) -> Size:
    return tensors.length if isinstance(tensors, UnallocatedList) else b.get_dim(tensors.items, 0)


def refine_element_shape(tensors: TensorList, declared: ElementShape) -> TensorList:
    """Return `tensors` with its element shape refined by `declared`."""
    if declared is None or isinstance(tensors, DenseList):
        return tensors
    if tensors.declared is not None:
        if len(declared) != len(tensors.declared):
            raise DiagnosticError(
                f"list elements cannot have both {len(declared)} and {len(tensors.declared)} dimensions"
            )
        declared = tuple(new if old is None else old for old, new in zip(tensors.declared, declared))
    return replace(tensors, declared=declared)


def allocate(
    b: Builder, unallocated: UnallocatedList, shape: Sequence[Dim], sources: Sequence[Node], ragged: bool
) -> DenseList:
    """Zeros for elements that will have `shape`. An unknown dimension is read from one of `sources` that has it."""
    sizes: list[Size | None] = []
    for dim, declared in zip(shape, _get_declared_sizes(unallocated, len(shape))):
        source = next((x for x in sources if dim in x.shape), None)
        sizes.append(
            dim if isinstance(dim, int) else b.get_dim(source, source.shape.index(dim)) if source else declared
        )
    items = b.full([unallocated.length, *(size or 0 for size in sizes)], 0, unallocated.dtype)
    shapes = b.full([unallocated.length, len(shape)], _UNWRITTEN, I32) if ragged or None in sizes else None
    return DenseList(items, shapes, unallocated.declared)


def to_dense(b: Builder, tensors: TensorList) -> DenseList:
    """Return `tensors` as a `DenseList`, with zeros for unwritten elements."""
    if isinstance(tensors, DenseList):
        return tensors
    if tensors.declared is None or (None in tensors.declared and tensors.length != 0):
        raise DiagnosticError("a list is read to which nothing was written, and whose element shape is unknown")
    sizes = [tensors.length, *(size or 0 for size in tensors.declared)]
    return DenseList(b.full(sizes, 0, tensors.dtype), None, tensors.declared)


def to_ragged(b: Builder, tensors: DenseList) -> DenseList:
    if tensors.shapes is not None:
        return tensors
    length, *sizes = b.get_dims(tensors.items)
    return replace(tensors, shapes=b.broadcast_to(b.to_vector(sizes), [length, len(sizes)]))


def resize_list(b: Builder, tensors: TensorList, length: Size) -> TensorList:
    """Truncate `tensors` to `length`, or extend it with unwritten elements."""
    if isinstance(tensors, UnallocatedList):
        return replace(tensors, length=length)
    return _truncate_list(b, _extend_list(b, tensors, length), length)


def write(b: Builder, tensors: TensorList, index: Size, item: Node, grow: bool = False) -> DenseList:
    """Return `tensors` with `item` at `index`. With `grow`, first extend the list to include `index`."""
    require_ranked(item)
    if isinstance(tensors, UnallocatedList):
        tensors = allocate(b, tensors, item.shape, [item], ragged=False)
    if grow:
        tensors = _extend_list(b, tensors, b.add(b.to_scalar(index), 1))
    elif isinstance(index, int) and isinstance(length := tensors.items.shape[0], int) and not 0 <= index < length:
        raise DiagnosticError(f"index {index} is out of range for a list of {length}")
    tensors, row = _pad_to_common_shape(b, tensors, b.expand_dims(item, 0))
    shapes = tensors.shapes and _replace_row(b, tensors.shapes, index, b.expand_dims(b.shape_of(item), 0))
    return replace(tensors, items=_replace_row(b, tensors.items, index, row), shapes=shapes)


def read(b: Builder, tensors: TensorList, index: Size) -> Node:
    tensors = to_dense(b, tensors)
    item = b.gather(tensors.items, b.to_scalar(index))
    return (
        item
        if tensors.shapes is None
        else _remove_padding(b, tensors, item, b.gather(tensors.shapes, b.to_scalar(index)))
    )


def gather_items(b: Builder, tensors: TensorList, indices: Node) -> DenseList:
    tensors = to_dense(b, tensors)
    if _is_identity_range(indices, tensors.items.shape[0]):
        return tensors
    return replace(
        tensors, items=b.gather(tensors.items, indices), shapes=tensors.shapes and b.gather(tensors.shapes, indices)
    )


def stack(b: Builder, tensors: TensorList) -> Node:
    """The elements, which must have one shape by now, along a new first axis."""
    tensors = to_dense(b, tensors)
    if tensors.shapes is None:
        return tensors.items
    return _remove_padding(b, tensors, tensors.items, b.maximum(b.reduce(REDUCE_MAX, tensors.shapes, [0]), _UNWRITTEN))


def concatenate(b: Builder, tensors: TensorList) -> tuple[Node, Node]:
    """The elements joined along their first axis, and their lengths along it."""
    tensors = to_dense(b, tensors)
    items = stack(b, tensors)
    if items.rank < 2:
        raise DiagnosticError("scalars cannot be concatenated")
    count, max_length = b.get_dims(items)[:2]
    if tensors.shapes is None:
        return b.flatten(items, 2), b.broadcast_to(b.to_scalar(max_length), [count])
    lengths = b.slice(tensors.shapes, [0, 0], [-1, 1])
    valid_indices = b.emit(Where(), b.flatten(b.emit(LESS, b.arange(max_length), lengths), 2))
    return b.gather(b.flatten(items, 2), b.squeeze(valid_indices, 1)), b.maximum(b.squeeze(lengths, 1), 0)


def split(b: Builder, x: Node, lengths: Node) -> DenseList:
    """Split the rows of `x` into a list of consecutive chunks of `lengths`."""
    count, rest = b.get_dim(lengths, 0), b.get_dims(x)[1:]
    if lengths.ints and len(set(lengths.ints)) == 1:
        return DenseList(b.reshape(x, [count, lengths.ints[0], *rest]))
    starts = b.sub(b.emit(Cumsum(), lengths, b.ints(0)), lengths)
    rows = b.add(b.expand_dims(starts, 1), b.arange(b.reduce(REDUCE_MAX, lengths, [0])))
    items = b.gather(x, b.minimum(rows, b.sub(b.to_scalar(b.get_dim(x, 0)), 1)))
    others = [b.broadcast_to(b.to_scalar(size), [count]) for size in rest]
    return DenseList(items, b.stack([lengths, *others], 1))


def put(b: Builder, tensors: TensorList, indices: Node, items: Node, grow: bool = False) -> DenseList:
    """`write` for each of `indices`, with the rows of `items`."""
    if indices.rank != 1 or not items.rank:
        raise DiagnosticError(f"indices {indices.type} must be a vector with one index for each row of {items.type}")
    if isinstance(tensors, UnallocatedList):
        if _is_identity_range(indices, items.shape[0]):
            full_list = DenseList(items, None, tensors.declared)
            has_same_length = b.to_scalar(tensors.length).get_elements("length")[0] == items.shape[0]
            return full_list if has_same_length or tensors.length == 0 else _extend_list(b, full_list, tensors.length)
        tensors = allocate(b, tensors, items.shape[1:], [items], ragged=False)
    if grow:
        tensors = _extend_list(b, tensors, b.add(b.reduce(REDUCE_MAX, b.pad(indices, [(0, 1)], -1), [0]), 1))
    tensors, padded_items = _pad_to_common_shape(b, tensors, items)
    coordinates, shapes = b.expand_dims(indices, 1), tensors.shapes
    if shapes is not None:
        count, *sizes = b.get_dims(items)
        shapes = scatter(b, "update", shapes, coordinates, b.broadcast_to(b.to_vector(sizes), [count, len(sizes)]))
    return replace(tensors, items=scatter(b, "update", tensors.items, coordinates, padded_items), shapes=shapes)


def _pad_to_common_shape(b: Builder, tensors: DenseList, items: Node) -> tuple[DenseList, Node]:
    """Pad the list `tensors` and the stacked `items` to a common element shape."""
    if tensors.items.rank != items.rank:
        raise DiagnosticError(
            f"a list of tensors with {tensors.items.rank - 1} dimensions cannot hold one with {items.rank - 1}"
        )
    mismatched_axes = [
        axis + 1 for axis in _find_ragged_axes(tensors) if tensors.items.shape[axis + 1] != items.shape[axis + 1]
    ]
    if not mismatched_axes:
        return tensors, items
    padded = _pad_to_lengths(b, tensors.items, {axis: b.get_dim(items, axis) for axis in mismatched_axes})
    return replace(to_ragged(b, tensors), items=padded), _pad_to_lengths(
        b, items, {axis: b.get_dim(padded, axis) for axis in mismatched_axes}
    )


def _is_identity_range(indices: Node, length: Dim) -> bool:
    """Return whether `indices` are 0, 1, ..., `length` - 1."""
    if indices.shape != (length,):
        return False
    if isinstance(indices.op, Range):
        return indices.inputs[0].ints == (0,) and indices.inputs[2].ints == (1,)
    return indices.ints is not None and indices.ints == tuple(range(len(indices.ints)))


def _get_declared_sizes(tensors: TensorList, rank: int) -> tuple[Size | None, ...]:
    return tensors.declared if tensors.declared is not None and len(tensors.declared) == rank else (None,) * rank


def _find_ragged_axes(tensors: DenseList) -> list[int]:
    """The axes along which elements are allowed to differ."""
    sizes = _get_declared_sizes(tensors, tensors.items.rank - 1)
    return [axis for axis, size in enumerate(sizes) if size != tensors.items.shape[axis + 1]]


def _remove_padding(b: Builder, tensors: DenseList, x: Node, shape: Node) -> Node:
    """Remove the padding from `x`, which is one element or all elements of `tensors`."""
    rank, axes = tensors.items.rank - 1, _find_ragged_axes(tensors)
    sizes = [b.index(shape, 0, axis) if axis in axes else -1 for axis in range(rank)]
    return b.slice(x, [0] * x.rank, [-1] * (x.rank - rank) + sizes)


def _replace_row(b: Builder, x: Node, index: Size, row: Node) -> Node:
    return b.emit(DynamicUpdateSlice(), x, row, b.to_vector([index, *[0] * (x.rank - 1)]))


def _pad_to_lengths(b: Builder, x: Node, min_lengths: dict[int, Size], value: int = 0) -> Node:
    """Pad each axis in `min_lengths` to at least its length there."""
    amounts = {
        axis: b.maximum(b.sub(b.to_scalar(size), b.to_scalar(b.get_dim(x, axis))), 0)
        for axis, size in min_lengths.items()
    }
    if all(amount.scalar == 0 for amount in amounts.values()):
        return x
    return b.pad(x, [(0, amounts.get(axis, 0)) for axis in range(x.rank)], value)


def _extend_list(b: Builder, tensors: DenseList, length: Size) -> DenseList:
    shapes = tensors.shapes and _pad_to_lengths(b, tensors.shapes, {0: length}, _UNWRITTEN)
    return replace(tensors, items=_pad_to_lengths(b, tensors.items, {0: length}), shapes=shapes)


def _truncate_list(b: Builder, tensors: DenseList, count: Size) -> DenseList:
    def slice_rows(x: Node) -> Node:
        return b.slice(x, [0] * x.rank, [count, *[-1] * (x.rank - 1)])

    return replace(tensors, items=slice_rows(tensors.items), shapes=tensors.shapes and slice_rows(tensors.shapes))
