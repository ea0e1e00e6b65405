"""Slices, splits and gathers."""

from batchconv.builder import Builder, Pass
from batchconv.decompositions.scatter import scatter
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.dims import normalize_axis
from batchconv.ir.types import I32, INDEX_TYPES
from batchconv.ops.slicing import Split, SplitV, StridedSlice, Unpack
from batchconv.readers.tensorflow.registry import importer

_MAX_RESULTS = 1 << 16


@importer("Slice")
def slice_of(b: Builder, x: Node, begin: Node, size: Node) -> Node:
    return b.slice(x, begin, size)


@importer("StridedSlice")
def strided_slice(
    b: Builder,
    x: Node,
    begin: Node,
    end: Node,
    strides: Node,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Node:
    count = len(strides.get_elements("strides"))
    entries: list[int] = []  # for each axis of x, the entry that slices it; `count` where none does
    new_axes: list[int] = []
    shrunk = 0
    for entry in range(count):
        if ellipsis_mask >> entry & 1:
            later = sum(not new_axis_mask >> other & 1 for other in range(entry + 1, count))
            entries += [count] * (x.rank - len(entries) - later)
        elif new_axis_mask >> entry & 1:
            new_axes.append(len(entries) - shrunk + len(new_axes))
        else:
            entries.append(entry)
            shrunk += shrink_axis_mask >> entry & 1
    if len(entries) > x.rank or ellipsis_mask.bit_count() > 1:
        raise DiagnosticError(
            f"the slice specification must have at most 1 ellipsis and index at most {x.rank} axes of {x.type}; got "
            f"{len(entries)} axes and ellipsis_mask={ellipsis_mask}"
        )
    entries += [count] * (x.rank - len(entries))

    def remap_mask(mask: int, default: int) -> int:
        return sum((default if entry == count else mask >> entry & 1) << axis for axis, entry in enumerate(entries))

    def remap_bounds(bounds: Node, default: int) -> Node:
        bounds = b.to_int32(bounds)
        return bounds if entries == list(range(count)) else b.gather(b.concat([bounds, b.ints([default])]), entries)

    shrink = remap_mask(shrink_axis_mask, 0)
    op = StridedSlice(remap_mask(begin_mask, 1) & ~shrink, remap_mask(end_mask, 1) & ~shrink, shrink)
    sliced = b.emit(op, x, remap_bounds(begin, 0), remap_bounds(end, 0), remap_bounds(strides, 1)) if x.rank else x
    return b.expand_dims(sliced, *new_axes)


@importer("TensorStridedSliceUpdate")
def strided_slice_update(
    b: Builder,
    x: Node,
    begin: Node,
    end: Node,
    strides: Node,
    value: Node,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Node:
    """Slice a tensor of the flat indices of `x` to obtain the scatter indices for `value`."""
    positions = strided_slice(
        b,
        b.compute_flat_indices(x),
        begin,
        end,
        strides,
        begin_mask=begin_mask,
        end_mask=end_mask,
        ellipsis_mask=ellipsis_mask,
        new_axis_mask=new_axis_mask,
        shrink_axis_mask=shrink_axis_mask,
    )
    value = b.squeeze(value, *range(value.rank - positions.rank))
    values = b.broadcast_to(value, b.shape_of(positions))
    return b.reshape(scatter(b, "update", b.flatten(x), b.expand_dims(positions, -1), values), b.shape_of(x))


def validate_result_count(count: int) -> int:
    if not 0 < count <= _MAX_RESULTS:
        raise DiagnosticError(f"the result count must be from 1 to {_MAX_RESULTS}; got {count}")
    return count


@importer("Split")
def split(b: Builder, axis: Node, x: Node, *, num_split: int) -> list[Node]:
    return b.emit_results(Split(validate_result_count(num_split)), axis, x)


@importer("SplitV")
def split_v(b: Builder, x: Node, sizes: Node, axis: Node, *, num_split: int) -> list[Node]:
    return b.emit_results(SplitV(validate_result_count(num_split)), x, b.cast_lengths(sizes), axis)


@importer("Unpack")
def unpack(b: Builder, x: Node, *, num: int, axis: int = 0) -> list[Node]:
    return b.emit_results(Unpack(validate_result_count(num), normalize_axis(axis, x.rank)), x)


@importer("Gather", "ResourceGather")
def gather(b: Builder, x: Node, indices: Node, *, batch_dims: int = 0) -> Node:
    batch_dims += indices.rank * (batch_dims < 0)
    return gather_v2(b, x, indices, b.ints(batch_dims), batch_dims=batch_dims)


@importer("GatherV2")
def gather_v2(b: Builder, x: Node, indices: Node, axis: Node, *, batch_dims: int = 0) -> Node:
    indices = indices if indices.dtype in INDEX_TYPES else b.cast(indices, I32)
    return b.gather(x, indices, resolve_gather_attributes(b, axis), batch_dims + indices.rank * (batch_dims < 0))


def resolve_gather_attributes(b: Builder, axis: Node) -> int:
    """ResolveGatherAttributes: convert the `axis` operand to an attribute. Its constant is removed if unused."""
    value = axis.require_int("axis")
    b.remarks.record_applied(Pass.RESOLVE_GATHER_ATTRIBUTES, "axes resolved")
    return value
