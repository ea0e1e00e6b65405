"""Lowering quantized nodes for which the target has no kernel."""

import numpy as np

from batchconv.builder import Builder, Pass
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import GetResult, Model, Node, TensorType
from batchconv.ir.quantized_arrays import dequantize_array
from batchconv.ir.types import F32, RESULTS
from batchconv.ops.elementwise import Cast
from batchconv.ops.quantization import DEQUANTIZE, QUANTIZE, Conversion
from batchconv.ops.shape import Bitcast
from batchconv.passes.patterns import emit_like
from batchconv.passes.rewriter import RuleSet, is_quantized, rewrite_rule
from batchconv.targets import Target


def has_illegal_quantized_node(model: Model, target: Target) -> bool:
    return any(
        node.inputs and is_quantized(node) and not isinstance(node.op, GetResult) and not target.is_legal(node)
        for node in model.walk()
    )


@rewrite_rule(DEQUANTIZE, quantized=True)
def fold_illegal_dequantize(b: Builder, node: Node) -> Node | None:
    """Store a source's quantized weights in float32 if the target cannot dequantize them."""
    (weights,) = node.inputs
    if b.context.options.quantize or not weights.is_constant or b.context.target.is_legal(node):
        return None
    _report_float_fallback(b, node)
    return _dequantize_operand(b, weights)


@rewrite_rule(quantized=True)
def fall_back_to_float(b: Builder, node: Node) -> Node | None:
    """Rewrite an illegal quantized `op(x)` as QUANTIZE(op(DEQUANTIZE(x))). Other rules then legalize the float op."""
    producer, target = node.producer, b.context.target
    if node.dtype is RESULTS or target.is_legal(producer) or not _has_float_equivalent(producer, target):
        return None
    activations = [x for x in producer.inputs if x.type.quant and not x.is_constant]
    if not activations:
        return None  # a hybrid op: float weights would undo its quantization, so it is reported as illegal
    if not all(target.is_legal(Node(DEQUANTIZE, (x,), TensorType(F32, x.shape), x.origin)) for x in activations):
        return None
    result = emit_like(b, node, [_dequantize_operand(b, x) for x in producer.inputs])
    if result.dtype != (F32 if node.type.quant else node.dtype):
        return None
    if node.type.quant and not target.is_legal(result := b.create_node(QUANTIZE, [result], node.type)):
        return None
    _report_float_fallback(b, producer)
    return result


def _has_float_equivalent(node: Node, target: Target) -> bool:
    """Return whether `node` computes on real values, as opposed to the stored integers, and has a float32 kernel."""
    op = node.op
    if op.has_declared_type or op.subgraphs or not op.pure or isinstance(op, Conversion | Cast | Bitcast):
        return False
    return F32 in target.get_dtypes(op) and all(x.type.quant or x.dtype == F32 for x in node.inputs[op.data_operands])


def _dequantize_operand(b: Builder, x: Node) -> Node:
    if not x.type.quant:
        return x
    return b.emit(DEQUANTIZE, x) if (value := x.value) is None else b.const(dequantize_array(np, value, x.type))


def _report_float_fallback(b: Builder, node: Node) -> None:
    """Warn that the illegal `node` computes in float32. Raises `DiagnosticError` if `integers_only` forbids that."""
    try:
        b.context.target.check_node(node)
    except DiagnosticError as error:
        if b.context.options.integers_only:
            raise DiagnosticError(f"integers_only is set, but {error.reason}", error.hint) from None
        b.remarks.warn(f"Quantized {node.op.name} falls back to float32: {error.reason}. {error.hint}".strip())


# In priority order: a rule that stays in integers belongs before the float fallback.
LEGALIZE_QUANTIZED = RuleSet(Pass.LOWER, (fold_illegal_dequantize, fall_back_to_float))
