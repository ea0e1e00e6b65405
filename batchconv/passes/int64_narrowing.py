"""Replacing int64 with int32, for targets without int64 kernels.

Inputs become int32, which changes the interface. Every other rewrite is exact, so a value that may exceed int32 stays
int64.
"""

from dataclasses import replace

from batchconv.builder import Builder, Context, Pass, ReplacementHistory
from batchconv.ir import Graph, Input, Model, Node
from batchconv.ir.evaluation_context import ContextualOp
from batchconv.ir.types import I32, I64, RESULTS
from batchconv.ops import elementwise as ops
from batchconv.ops.indexing import GatherNd
from batchconv.ops.reduce import ArgMax, ArgMin
from batchconv.ops.shape import ShapeOf
from batchconv.ops.slicing import Gather
from batchconv.passes.analysis.integer_intervals import (
    INT32_BOUNDS,
    MAX_SEARCH_DEPTH,
    RING_OPS,
    Bounds,
    compute_bounds,
    propagate_bounds,
)
from batchconv.passes.patterns import emit_like
from batchconv.passes.rewriter import RuleSet, rewrite_model, rewrite_rule

_ORDER_BASED_OPS = {
    op.name
    for op in (ops.EQUAL, ops.NOT_EQUAL, ops.LESS, ops.LESS_EQUAL, ops.GREATER, ops.GREATER_EQUAL, ArgMax, ArgMin)
}


def _is_int32_bounded(bounds: Bounds | None) -> bool:
    return bounds is not None and INT32_BOUNDS[0] <= bounds[0] and bounds[1] <= INT32_BOUNDS[1]


def _is_widened(node: Node) -> bool:
    """Return whether `node` is an int64 constant within int32, or a cast to int64 from a dtype within int32."""
    if node.dtype != I64 or node.type.quant:
        return False
    if isinstance(node.op, ops.Cast):
        return node.inputs[0].dtype.kind in "biu" and _is_int32_bounded(compute_bounds(node.inputs[0], 0))
    return node.is_constant and _is_int32_bounded(compute_bounds(node))


def _cast_to_int32(b: Builder, node: Node) -> Node:
    return b.cast(node.inputs[0] if node.inputs and _is_widened(node) else node, I32)


@rewrite_rule(ArgMax, ArgMin, ShapeOf)
def narrow_index_result(b: Builder, node: Node) -> Node | None:
    """LiteRT stores dimensions in 32 bits, so an index or a dimension fits int32."""
    if node.dtype != I64 or not isinstance(node.op, ArgMax | ShapeOf):
        return None
    return b.cast(b.create_node(replace(node.op, dtype=I32), node.inputs, node.type._replace(dtype=I32)), I64)


@rewrite_rule()
def narrow_index_operands(b: Builder, node: Node) -> Node | None:
    """Pass int32 indices, axes and sizes. A lookup's indices need no bounds, since larger ones are invalid."""
    op = node.op
    if not op.pure or op.subgraphs or op.is_foreign or op.has_declared_type or node.producer is not node:
        return None
    if isinstance(op, ContextualOp):  # a table's keys and default value keep the table's dtypes
        return None
    data_positions = range(len(node.inputs))[op.data_operands]
    indices = [x for position, x in enumerate(node.inputs) if position not in data_positions and x.dtype == I64]
    indices = [x for x in indices if not x.type.quant]  # the bias of an int16 layer
    if not indices or not (isinstance(op, Gather | GatherNd) or all(map(_is_widened, indices))):
        return None
    inputs = [
        _cast_to_int32(b, x) if position not in data_positions and x in indices else x
        for position, x in enumerate(node.inputs)
    ]
    return b.create_node(op, inputs, node.type)


@rewrite_rule()
def narrow_data_operands(b: Builder, node: Node) -> Node | None:
    """Compute an op on widened operands in int32 if its result fits."""
    op = (producer := node.producer).op
    operands = producer.inputs[op.data_operands]
    if node.dtype is RESULTS or not op.pure or not operands or not all(map(_is_widened, operands)):
        return None
    if isinstance(op, ops.Cast):
        return b.cast(_cast_to_int32(b, operands[0]), node.dtype) if node.dtype != I64 else None
    if op.name not in _ORDER_BASED_OPS and not _is_int32_bounded(propagate_bounds(producer, MAX_SEARCH_DEPTH)):
        return None
    inputs = [_cast_to_int32(b, x) if x in operands else x for x in producer.inputs]
    return b.cast(emit_like(b, node, inputs), node.dtype)


@rewrite_rule(ops.Cast)
def narrow_truncated_arithmetic(b: Builder, node: Node) -> Node | None:
    """The low 32 bits of a sum, difference or product depend only on the low 32 bits of its operands."""
    (x,) = node.inputs
    if node.dtype != I32 or x.dtype != I64 or x.op.name not in RING_OPS or getattr(x.op, "activation", None):
        return None
    return b.emit(x.op, *(_cast_to_int32(b, operand) for operand in x.inputs))


_INDEX_RULES = (narrow_index_result, narrow_index_operands)
NARROW_INT64 = RuleSet(
    Pass.LOWER,
    (
        *_INDEX_RULES,
        *(rule._replace(quantized=True) for rule in _INDEX_RULES),
        narrow_data_operands,
        narrow_truncated_arithmetic,
    ),
)


def _narrow_inputs(graph: Graph, context: Context) -> Graph:
    """Return `graph` with int32 inputs that are cast to int64, in place of its int64 inputs."""
    b, inputs, rebuilt = Builder(context), dict(graph.inputs), dict[Node, Node]()
    for name, node in graph.inputs.items():
        assert isinstance(node.op, Input)
        if node.dtype == I64 and not node.type.quant:
            b.origin, default = node.origin, node.op.default
            inputs[name] = b.input(node.type._replace(dtype=I32), None if default is None else default.astype(I32))
            rebuilt[node] = b.cast(inputs[name], I64)
    for node in graph:
        if any(rebuilt.get(x, x) is not x for x in node.inputs):
            b.origin = node.origin
            rebuilt[node] = b.create_node(node.op, [rebuilt[x] for x in node.inputs], node.type)
        rebuilt.setdefault(node, node)
    return replace(graph.remap(rebuilt), inputs=inputs)


def _narrow_outputs(graph: Graph, context: Context) -> Graph:
    b, outputs = Builder(context), dict(graph.outputs)
    for name, node in graph.outputs.items():
        if _is_widened(node):
            b.origin = node.origin
            outputs[name] = _cast_to_int32(b, node)
    return replace(graph, outputs=outputs)


def narrow_model(source: Model, context: Context, lineage: ReplacementHistory) -> tuple[Model, Model]:
    """Return the reference of verification, which takes int32 inputs but computes in int64, and the narrowed model."""
    reference = source.map_signatures(lambda graph: _narrow_inputs(graph, context))
    model = rewrite_model(reference, [NARROW_INT64], context, lineage)
    return reference, model.map_signatures(lambda graph: _narrow_outputs(graph, context))
