"""When each activation is live, on one time axis for all graphs, and which activations share memory."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from batchconv.ir import Graph, Node
from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.memory.kernel_memory import list_scratch_sizes
from batchconv.memory.tensors import (
    ALIGNMENT,
    Tensor,
    align_size,
    get_stored_shape,
    get_tensor,
    is_operator,
    list_activation_sizes,
)
from batchconv.ops.opaque import get_display_name
from batchconv.ops.shape import Reshape
from batchconv.ops.slicing import Slice


class Extent(NamedTuple):
    """`size` bytes at `offset`, which are live from the time `start` to the time `end`, inclusive."""

    offset: int
    size: int
    start: int
    end: int


Block = Sequence[Extent]  # disjoint extents at fixed offsets from one address


@fast_dataclass(frozen=False, eq=False)
class Activation:
    size: int
    start: int
    end: int  # the last operator that has it as an operand
    read_end: int  # the same, without the operators whose results are views of it
    base: "Activation | None" = None  # for a view, the activation that contains it
    offset: int = 0  # within `base`


class Lifetimes:
    """Follows Micro's `AllocationInfoBuilder`: a subgraph runs within the lifetime of its caller's tensors."""

    def __init__(self, get_order: Callable[[Graph], Sequence[Node]]) -> None:
        self.activations: dict[Graph, dict[Tensor, Activation]] = {}
        self.scratch: list[Extent] = []  # all the scratch buffers of an operator form one extent
        self.scratch_count = 0
        self.start_times: dict[Node, int] = {}  # of the operators
        self.time = 0
        self._get_order = get_order

    def add_graph(self, graph: Graph) -> None:
        self.time += 1
        activations, order = self.activations.setdefault(graph, {}), self._get_order(graph)
        for node in order:
            if not is_operator(node):
                self._define_results(node, activations)
        for node in filter(is_operator, order):
            start = self.time = self.time + 1
            self.start_times.setdefault(node, start)
            self._define_results(node, activations)
            for subgraph in node.op.subgraphs:
                self.add_graph(subgraph)
            self._define_results(node, activations)
            for operand in node.inputs:
                if activation := activations.get(get_tensor(operand)):
                    activation.end = self.time
                    if operand is node.inputs[0] and (offset := _get_view_offset(node)) is not None:
                        view = activations[node, 0]
                        view.base, view.offset = activation.base or activation, activation.offset + offset
                    else:
                        activation.read_end = self.time
            if sizes := list_scratch_sizes(node, get_display_name(node.op)):
                self.scratch.append(Extent(0, sum(map(align_size, sizes)), start, self.time))
                self.scratch_count += len(sizes)
        for output in graph.outputs.values():
            if activation := activations.get(get_tensor(output)):
                activation.end = activation.read_end = self.time

    def _define_results(self, node: Node, activations: dict[Tensor, Activation]) -> None:
        for index, size in enumerate(list_activation_sizes(node)):
            activation = activations.setdefault((node, index), Activation(size, self.time, self.time, self.time))
            activation.end = activation.read_end = self.time

    def create_blocks(self) -> dict[Activation, Block]:
        """Return the block of each activation that is not a view. Each byte is live until its own last use."""
        groups: dict[Activation, list[Activation]] = {}
        for activations in self.activations.values():
            for activation in activations.values():
                groups.setdefault(activation.base or activation, []).append(activation)
        return {base: _merge_views(base, members) for base, members in groups.items()}


def _merge_views(base: Activation, members: Sequence[Activation]) -> Block:
    bounds = sorted({bound for member in members for bound in (member.offset, member.offset + member.size)})
    indices = {bound: index for index, bound in enumerate(bounds)}
    ends = [base.start] * (len(bounds) - 1)
    for member in sorted(members, key=lambda member: member.read_end):
        first, last = indices[member.offset], indices[member.offset + member.size]
        ends[first:last] = [member.read_end] * (last - first)
    return [Extent(low, high - low, base.start, end) for (low, high), end in zip(itertools.pairwise(bounds), ends)]


def _get_view_offset(node: Node) -> int | None:
    """Return where the result of `node` lies in its first operand, if the kernel only copies one aligned range.

    With the result at that address, the kernel copies each byte onto itself.
    """
    operand = node.inputs[0]
    if isinstance(node.op, Reshape):
        return 0
    if not isinstance(node.op, Slice) or (begin := node.inputs[1].ints) is None:
        return None
    shape, lengths = get_stored_shape(operand.type), get_stored_shape(node.type)
    inner_axis = next((axis + 1 for axis, length in enumerate(lengths) if length != 1), len(lengths))
    if shape[inner_axis:] != lengths[inner_axis:]:
        return None
    offset = sum(index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(begin)) * node.dtype.itemsize
    return None if offset % ALIGNMENT else offset


def compute_live_sizes(blocks: Sequence[Block]) -> list[int]:
    """Return the total live bytes at each time. No assignment of offsets needs less than the maximum."""
    changes = Counter[int]()
    for extent in itertools.chain.from_iterable(blocks):
        changes[extent.start] += extent.size
        changes[extent.end + 1] -= extent.size
    return list(itertools.accumulate(changes[time] for time in range(max(changes, default=0) + 1)))


def compute_peak_size(graph: Graph, get_order: Callable[[Graph], Sequence[Node]] = list) -> int:
    """Return the maximum of the live bytes of `graph`, with its nodes in the order that `get_order` returns."""
    lifetimes = Lifetimes(get_order)
    lifetimes.add_graph(graph)
    return max(compute_live_sizes([*lifetimes.create_blocks().values(), lifetimes.scratch]))
