"""Batching rules, which evaluate a node on several samples in one call. Call overhead dominates on small tensors."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from batchconv.ir import Graph, Input, Node
from batchconv.ir.types import RESULTS
from batchconv.ops.concatenation import Concat, Pad
from batchconv.ops.convolution import AveragePool2D, MaxPool2D
from batchconv.ops.linear import Affine, BatchMatMul, LastAxisFunction
from batchconv.ops.quantization import FakeQuant
from batchconv.ops.reduce import Reduce
from batchconv.ops.resize import Resize
from batchconv.ops.shape import ReshapeLike, ShapeOf, Transpose
from gpu_kernels import Array, ArrayModule

NodeEvaluator = Callable[[Node, Sequence[Any]], Any]

# These process each index of their first operand's first axis independently.
_LEADING_BATCH_AXIS_OPS = (Affine, LastAxisFunction, AveragePool2D, MaxPool2D, Resize)


class BatchedValue:
    """One value per sample: `values` is an array with a leading sample axis, or a list if the shapes differ."""

    def __init__(self, values: Any) -> None:
        self.values = values

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, sample_index: int) -> Any:
        return self.values[sample_index] if self.is_ragged else self.values[sample_index, ...]

    @property
    def is_ragged(self) -> bool:
        return isinstance(self.values, list)


def can_batch(graph: Graph) -> bool:
    """Return whether `graph` is stateless. A stateful graph must process its samples sequentially."""
    return all(node.op.pure or isinstance(node.op, Input) for node in graph.walk())


def evaluate_batched_node(xp: ArrayModule, evaluate_node: NodeEvaluator, node: Node, operands: Sequence[Any]) -> Any:
    """Evaluate `node` for all samples. An operand or result that is not a `BatchedValue` is shared by all of them."""
    batches = [x for x in operands if isinstance(x, BatchedValue)]
    if not batches:
        return evaluate_node(node, operands)
    if not any(batch.is_ragged or not batch.values.size for batch in batches):
        if isinstance(node.op, ShapeOf):
            return evaluate_node(node, _select_sample(operands, 0))
        if (values := _apply_batching_rule(evaluate_node, node, operands, len(batches))) is not None:
            return BatchedValue(values)
    results = [evaluate_node(node, _select_sample(operands, index)) for index in range(len(batches[0]))]
    is_uniform = node.dtype is not RESULTS and len({result.shape for result in results}) == 1
    return BatchedValue(xp.stack(results) if is_uniform else results)


def _select_sample(operands: Sequence[Any], sample_index: int) -> list[Any]:
    return [x[sample_index] if isinstance(x, BatchedValue) else x for x in operands]


def _apply_batching_rule(
    evaluate_node: NodeEvaluator, node: Node, operands: Sequence[Any], batched_operand_count: int
) -> Array | None:
    """Return the results with a leading sample axis, or None if no rule applies to `node`."""
    op, (first, *rest) = node.op, operands
    if isinstance(op, BatchMatMul) or (op.elementwise and not (isinstance(op, FakeQuant) and op.per_channel)):
        rank = max(x.values.ndim - 1 if isinstance(x, BatchedValue) else x.ndim for x in operands)
        return evaluate_node(
            node, [_expand_rank(x.values, rank) if isinstance(x, BatchedValue) else x for x in operands]
        )
    if isinstance(op, Concat) and batched_operand_count == len(operands):
        batched_node = Node(replace(op, axis=op.axis + 1), node.inputs, node.type, node.origin)
        return evaluate_node(batched_node, [x.values for x in operands])
    if batched_operand_count > 1 or not isinstance(first, BatchedValue):
        return None
    x, rank = first.values, first.values.ndim - 1
    if isinstance(op, ReshapeLike):
        return x.reshape(len(x), *evaluate_node(node, _select_sample(operands, 0)).shape)
    if rank > 1 and isinstance(op, _LEADING_BATCH_AXIS_OPS):
        merged = evaluate_node(node, [x.reshape(-1, *x.shape[2:]), *rest])
        return merged.reshape(len(x), len(merged) // len(x), *merged.shape[1:])
    if rank and isinstance(op, Transpose | Reduce | Pad) and (ints := node.inputs[1].ints) is not None:
        if isinstance(op, Pad):
            return evaluate_node(node, [x, np.reshape((0, 0, *ints), (-1, 2)), *rest[1:]])
        axes = [axis % rank + 1 for axis in ints]
        return evaluate_node(node, [x, np.array([0, *axes] if isinstance(op, Transpose) else axes, int)])
    return None


def _expand_rank(values: Array, rank: int) -> Array:
    """Insert axes of length 1 after the sample axis until each sample has `rank`, so that broadcasting skips it."""
    return values.reshape(len(values), *[1] * (rank + 1 - values.ndim), *values.shape[1:])
