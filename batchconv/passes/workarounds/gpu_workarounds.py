"""Operators that LiteRT's GPU accelerator accepts and computes incorrectly. An app may delegate any file to it."""

from weakref import WeakKeyDictionary

import numpy as np

from batchconv.builder import Builder
from batchconv.builder.outlining import create_subgraph
from batchconv.ir import GetResult, Graph, Node
from batchconv.ir.types import F32
from batchconv.ops.concatenation import Pack, Pad, PadWith
from batchconv.ops.control import While
from batchconv.ops.elementwise import PRELU, RELU, LeakyRelu
from batchconv.ops.indexing import DynamicUpdateSlice
from batchconv.ops.linear import BatchMatMul, FullyConnected, Softmax
from batchconv.ops.quantization import Dequantize, FakeQuant
from batchconv.ops.reduce import ArgMax, TopK
from batchconv.ops.sequence import Cumsum
from batchconv.ops.shape import ReshapeLike
from batchconv.passes.patterns import emit_like
from batchconv.passes.rewriter import rewrite_rule
from batchconv.targets import gpu

# Each result of a loop is rewritten separately, and all must read the same new loop.
_expanded_loops: WeakKeyDictionary[While, While | None] = WeakKeyDictionary()


@rewrite_rule(LeakyRelu)
def replace_steep_leaky_relu(b: Builder, node: Node) -> Node | None:
    """The accelerator's LEAKY_RELU is correct only for 0 <= alpha <= 1."""
    if not isinstance(node.op, LeakyRelu):
        return None
    (x,), alpha = node.inputs, node.op.alpha
    if 0 <= alpha <= 1 or node.dtype != F32:
        return None
    if 1 <= x.rank <= gpu.MAX_RANK and isinstance(channel_count := x.shape[-1], int):
        return b.emit(PRELU, x, b.const(np.full(channel_count, alpha, F32)))
    return b.add(b.emit(RELU, x), b.mul(b.minimum(x, 0), alpha))


@rewrite_rule(Pad, PadWith)
def pad_rank_3_in_rank_4(b: Builder, node: Node) -> Node | None:
    """The accelerator's padding is wrong in rank 3. The new axis is the one that a 1-D convolution adds anyway."""
    x, paddings, *value = node.inputs
    if x.rank != 3 or x.dtype not in gpu.DTYPES or (amounts := paddings.ints) is None:
        return None
    expanded_paddings = b.const(np.reshape((*amounts[:2], 0, 0, *amounts[2:]), (4, 2)), paddings.dtype)
    return b.squeeze(b.emit(node.op, b.expand_dims(x, 1), expanded_paddings, *value), 1)


@rewrite_rule(Softmax)
def compute_softmax_in_rank_2(b: Builder, node: Node) -> Node | None:
    """In rank 1, the accelerator takes the only axis for the batch."""
    return b.squeeze(b.emit(node.op, b.expand_dims(node.inputs[0], 0)), 0) if node.rank == 1 else None


@rewrite_rule(FullyConnected)
def multiply_runtime_weights(b: Builder, node: Node) -> Node | None:
    """The accelerator's FULLY_CONNECTED is wrong with run-time weights."""
    op, (x, weights, bias) = node.op, node.inputs
    if not isinstance(op, FullyConnected) or weights.is_constant or isinstance(weights.op, Dequantize | FakeQuant):
        return None
    y = b.emit(BatchMatMul(transpose_y=True), b.reshape(x, [-1, b.get_dim(weights, 1)]), weights)
    y = b.add(y, bias) if bias.shape else y
    y = b.emit(op.activation, y) if op.activation else y
    return b.reshape(y, [*b.get_dims(x)[:-1], b.get_dim(weights, 0)]) if op.keep_dims else y


@rewrite_rule(ArgMax, Cumsum, GetResult)
def leave_incorrect_kernel_to_cpu(b: Builder, node: Node) -> Node | None:
    """Run the op at a rank that the accelerator declines. `target="gpu"` has forms that it computes correctly."""
    producer = node.producer
    if b.target.accelerator is not None or not gpu.has_incorrect_kernel(producer):
        return None
    x, parameter = producer.inputs
    new_axes = range(gpu.MAX_RANK + 1 - x.rank)
    if not isinstance(producer.op, TopK):
        parameter = b.ints(parameter.require_int("axis") % x.rank + len(new_axes))
    return b.squeeze(emit_like(b, node, [b.expand_dims(x, *new_axes), parameter]), *new_axes)


@rewrite_rule(DynamicUpdateSlice)
def update_slice_in_rank_4(b: Builder, node: Node) -> Node | None:
    """Below rank 4, the accelerator ignores a run-time start index on axis 0."""
    x, update, start = node.inputs
    if not 0 < x.rank < gpu.MAX_RANK or start.is_constant or x.shape[0] == update.shape[0]:
        return None
    axes = range(gpu.MAX_RANK - x.rank)
    if isinstance(start.op, Pack):
        start = b.stack([*[b.const(0, start.dtype)] * len(axes), *start.inputs])
    else:
        start = b.concat([b.const([0] * len(axes), start.dtype), start])
    return b.squeeze(b.emit(node.op, b.expand_dims(x, *axes), b.expand_dims(update, *axes), start), *axes)


@rewrite_rule(GetResult)
def carry_sequences_in_rank_4(b: Builder, node: Node) -> Node | None:
    """Move the reshapes of `update_slice_in_rank_4` out of a loop, where they copy the sequence in each iteration."""
    loop = node.inputs[0]
    if not isinstance(op := loop.op, While) or not op.pure:
        return None
    if op not in _expanded_loops:
        _expanded_loops[op] = _expand_sequences(b, op)
    if (expanded := _expanded_loops[op]) is None:
        return None
    pairs = zip(loop.inputs, expanded.body.inputs.values(), op.body.inputs.values())
    operands = [b.expand_dims(x, *range(new.rank - old.rank)) for x, new, old in pairs]
    result = b.emit(node.op, b.emit(expanded, *operands))
    return b.squeeze(result, *range(result.rank - node.rank))


def _expand_sequences(b: Builder, loop: While) -> While | None:
    """Return `loop` with rank 4 for each value that its body only updates, or None if there is no such value."""
    inputs, outputs = list(loop.body.inputs.values()), list(loop.body.outputs.values())
    condition_inputs, is_changed = list(loop.condition.inputs.values()), False
    for index, (x, y) in enumerate(zip(inputs, outputs)):
        update = _skip_reshapes(loop.body, y)
        if not isinstance(update.op, DynamicUpdateSlice) or not 0 < x.rank < gpu.MAX_RANK or x.shape != y.shape:
            continue
        sequence = update.inputs[0]
        is_expanded = sequence.shape == (1,) * (gpu.MAX_RANK - x.rank) + x.shape
        is_only_updated = (
            _skip_reshapes(loop.body, sequence) is x and loop.body.use_counts[x] == loop.body.use_counts[update] == 1
        )
        if is_expanded and is_only_updated and not loop.condition.use_counts[condition_inputs[index]]:
            inputs[index], condition_inputs[index] = b.input(sequence.type), b.input(sequence.type)
            outputs[index] = b.create_node(update.op, [inputs[index], *update.inputs[1:]], update.type)
            is_changed = True
    if not is_changed or loop.body.effects or loop.condition.effects:
        return None
    return While(create_subgraph(condition_inputs, loop.condition.outputs.values()), create_subgraph(inputs, outputs))


def _skip_reshapes(graph: Graph, node: Node) -> Node:
    """Return the operand of the chain of single-use reshapes that ends at `node`."""
    while isinstance(node.op, ReshapeLike) and graph.use_counts[node] == 1:
        node = node.inputs[0]
    return node
