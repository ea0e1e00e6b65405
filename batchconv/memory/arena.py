"""The offline memory plan of a model, and an upper bound on the arena that TFLite Micro needs with it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property

import numpy as np

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Graph, Model, Node, TensorType
from batchconv.memory.kernel_memory import compute_state_size
from batchconv.memory.lifetimes import Extent, Lifetimes, compute_live_sizes
from batchconv.memory.offsets import Occupancy, assign_addresses, find_lowest_address
from batchconv.memory.scheduling import schedule_nodes
from batchconv.memory.tensors import Tensor, align_size, compute_size, get_result_types, is_operator, is_variable
from batchconv.ops.opaque import get_display_name

_PLANNED_BY_RUNTIME = -1

# Sizes of Micro's structures with 64-bit pointers.
_INTERPRETER_SIZE = 1024  # the allocators, the planner and alignment
_SUBGRAPH_SIZE = 48
_TENSOR_SIZE = 24  # TfLiteEvalTensor
_OPERATOR_SIZE = 64  # NodeAndRegistration
_FULL_TENSOR_SIZE = 128  # TfLiteTensor and its quantization parameters, without the zero points
_RESOURCE_VARIABLE_SIZE = 64
_SCRATCH_HANDLE_SIZE = 8
_SCRATCH_REQUEST_SIZE = 16
_MAX_SCRATCH_REQUESTS = 12  # reserved for each operator while it is prepared
_ALLOCATION_INFO_SIZE = 32
_PLANNER_ENTRY_SIZE = 40


class MemoryPlan:
    """Sizes are in bytes. Offsets are assigned on first use, so `min_arena_size` is cheap."""

    METADATA_NAME = "OfflineMemoryAllocation"

    def __init__(self, model: Model) -> None:
        self.get_order = cache(schedule_nodes)
        self._lifetimes = lifetimes = Lifetimes(self.get_order)
        for graph in model.signatures.values():
            lifetimes.add_graph(graph)
        self._blocks = lifetimes.create_blocks()
        self.peak_size = max(compute_live_sizes([*self._blocks.values(), lifetimes.scratch]))
        callers = dict.fromkeys(node.op for node in model.walk() if node.op.subgraphs)
        graphs = [*model.signatures.values(), *(subgraph for op in callers for subgraph in op.subgraphs)]
        nodes = [node for graph in graphs for node in graph]
        self.persistent_size = (
            _INTERPRETER_SIZE
            + _SUBGRAPH_SIZE * len(graphs)
            + _SCRATCH_HANDLE_SIZE * lifetimes.scratch_count
            + sum(map(_compute_full_tensor_size, _list_interface_types(graphs[0])))
            + sum(map(compute_persistent_size, nodes))
            + sum(_list_resource_variable_sizes(nodes))
        )
        # While it loads the model, Micro keeps temporary data where the activations will be.
        buffer_count = lifetimes.scratch_count + sum(len(lifetimes.activations[graph]) for graph in graphs)
        planning_size = _PLANNER_ENTRY_SIZE * buffer_count + _ALLOCATION_INFO_SIZE * (
            lifetimes.scratch_count + sum(map(_count_tensors, nodes))
        )
        request_size = _SCRATCH_REQUEST_SIZE * (lifetimes.scratch_count + _MAX_SCRATCH_REQUESTS)
        self._loading_size = request_size + max(planning_size, *map(_compute_preparation_size, nodes), 0)

    @property
    def min_arena_size(self) -> int:
        """A lower bound on `arena_size`."""
        return align_size(self.persistent_size + max(self.peak_size, self._loading_size))

    @property
    def arena_size(self) -> int:
        return align_size(self.persistent_size + max(self.activation_size, self._loading_size))

    @cached_property
    def activation_size(self) -> int:
        """The size of the activations and scratch buffers. Micro puts each of the latter in the lowest free range."""
        occupancy, size = Occupancy(self._lifetimes.time), 0
        for graph, activations in self._lifetimes.activations.items():
            for tensor, activation in activations.items():
                offset = self._offsets[graph][tensor]
                occupancy.add_extent(Extent(0, activation.size, activation.start, activation.end), offset)
                size = max(size, offset + activation.size)
        scratch = self._lifetimes.scratch
        return max([size, *(find_lowest_address(occupancy.list_conflicts([x])) + x.size for x in scratch)])

    @cached_property
    def _offsets(self) -> dict[Graph, dict[Tensor, int]]:
        blocks = [*self._blocks.values(), *([extent] for extent in self._lifetimes.scratch)]
        addresses = dict(zip(self._blocks, assign_addresses(blocks)))
        return {
            graph: {tensor: addresses[x.base or x] + x.offset for tensor, x in activations.items()}
            for graph, activations in self._lifetimes.activations.items()
        }

    def encode_offsets(self, subgraphs: Iterable[tuple[Graph, Mapping[Node, int], int]]) -> bytes:
        """Return the metadata for `subgraphs`: each a graph, its nodes' first tensor indices and its tensor count."""
        if self.activation_size >= 2**31:
            raise DiagnosticError(f"the activations need {self.activation_size:,} bytes; TFLite Micro's limit is 2 GiB")
        offsets: list[int] = []
        for graph, indices, tensor_count in subgraphs:
            first_index = len(offsets)
            offsets += [_PLANNED_BY_RUNTIME] * tensor_count
            for (node, result_index), offset in self._offsets[graph].items():
                offsets[first_index + indices[node] + result_index] = offset
        return np.array([1, 0, len(offsets), *offsets], "<i4").tobytes()  # the format version and subgraph come first


def compute_persistent_size(node: Node) -> int:
    """Return the bytes that Micro allocates for `node` for the lifetime of the interpreter."""
    size = _TENSOR_SIZE * _count_tensors(node)
    if is_variable(node):
        size += compute_size(node.type)
    if is_operator(node):
        size += _OPERATOR_SIZE + compute_state_size(node, get_display_name(node.op))
    return size


def _count_tensors(node: Node) -> int:
    return len(get_result_types(node)) + len(node.op.intermediates)


def _list_interface_types(graph: Graph) -> list[TensorType]:
    return [node.type for side in (graph.inputs, graph.outputs) for node in side.values()]


def _compute_full_tensor_size(type: TensorType) -> int:
    return _FULL_TENSOR_SIZE + align_size(4 * len(type.quant.scales) if type.quant else 0)


def _compute_preparation_size(node: Node) -> int:
    return sum(map(_compute_full_tensor_size, [*(x.type for x in node.inputs), *get_result_types(node)]))


def _list_resource_variable_sizes(nodes: Sequence[Node]) -> Iterator[int]:
    sizes: dict[object, int] = {}
    for node in nodes:
        if get_display_name(node.op) == "ASSIGN_VARIABLE":
            handle, value = node.inputs[:2]
            op = handle.producer.op
            key = tuple(op.encode().fields.values()) if get_display_name(op) == "VAR_HANDLE" else op
            sizes[key] = max(sizes.get(key, 0), compute_size(value.type))
    return (_RESOURCE_VARIABLE_SIZE + size for size in sizes.values())
