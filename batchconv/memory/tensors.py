"""The tensors that the writer creates for a node, and their sizes in the arena."""

import math
from collections.abc import Sequence

from batchconv.ir import GetResult, Input, Node, NoValue, TensorType
from batchconv.ir.types import RESULTS
from batchconv.ops.opaque import VariableTensor

ALIGNMENT = 16  # of every buffer in the arena

Tensor = tuple[Node, int]  # the producer, and the index of its result


def align_size(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def get_stored_shape(type: TensorType) -> list[int]:
    """Return the shape that Micro allocates, in which an unknown dimension is 1."""
    return [dim if isinstance(dim, int) else 1 for dim in type.shape]


def count_elements(type: TensorType) -> int:
    return math.prod(get_stored_shape(type))


def compute_size(type: TensorType) -> int:
    return align_size(count_elements(type) * type.dtype.itemsize)


def get_tensor(node: Node) -> Tensor:
    return (node.inputs[0], node.op.index) if type(node.op) is GetResult else (node, 0)


def get_result_types(node: Node) -> Sequence[TensorType]:
    """Return the types of the tensors that `node` itself defines."""
    if type(node.op) is GetResult:
        return ()
    return node.type.results if node.dtype is RESULTS else (node.type,)


def is_operator(node: Node) -> bool:
    return not node.is_constant and not isinstance(node.op, GetResult | NoValue | Input)


def is_variable(node: Node) -> bool:
    """Return whether the result of `node` keeps its value between calls, and so is not an activation."""
    return isinstance(node.op, VariableTensor) or node.op.writes_variable_tensor


def list_activation_sizes(node: Node) -> list[int]:
    """Return the size of each activation tensor that `node` defines."""
    return [] if node.is_constant or is_variable(node) else list(map(compute_size, get_result_types(node)))
