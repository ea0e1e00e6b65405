"""Rewriting a float graph into an equivalent form that quantizes better."""

from dataclasses import replace

import numpy as np

from batchconv.builder import Builder, Context
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Graph, Node, Op
from batchconv.ir.quantized_arrays import dequantize_array
from batchconv.ir.types import F16, F32
from batchconv.ops.convolution import AveragePool2D
from batchconv.ops.elementwise import DIV, MUL, NEG, SQUARE, Binary
from batchconv.ops.quantization import Dequantize, FakeQuant, Quantize
from batchconv.ops.reduce import MEAN
from batchconv.options.quantization import INTEGER_MODES
from batchconv.quantize.graphs import rebuild
from gpu_kernels import LazyConstant, Step, release_pages

QatParameters = dict[Node, FakeQuant]  # of constants


class Preparation:
    """One instance serves all signatures, so that their weights remain shared."""

    def __init__(self, context: Context) -> None:
        self.qat_parameters: QatParameters = {}
        self._b, self._options = Builder(context), context.options
        self._rebuilt: dict[Node, Node] = {}

    def apply(self, graph: Graph) -> Graph:
        return rebuild(graph, self._b, self._rewrite_node, self._rebuilt)

    def _rewrite_node(self, node: Node, op: Op, inputs: tuple[Node, ...]) -> Node | None:
        if isinstance(op, Quantize) or (not isinstance(op, Dequantize) and any(x.type.quant for x in inputs)):
            raise DiagnosticError(
                "the model is quantized already", "Quantize the float model that it was converted from."
            )
        if isinstance(op, FakeQuant | Dequantize) and inputs[0].constant_data is not None:
            return self._unwrap_constant(op, inputs[0])
        if node.constant_data is not None:
            return self._materialize_constant(node) if self._options.calibration is not None else None
        if inputs != node.inputs and not op.subgraphs and all(x.is_constant for x in inputs):
            return self._b.emit(op, *inputs)  # the removed wrapper op had prevented constant folding
        if self._options.quantize in INTEGER_MODES and node.dtype == F32:
            return self._rewrite_for_integer_kernel(op, inputs)
        return None

    def _unwrap_constant(self, op: FakeQuant | Dequantize, constant: Node) -> Node:
        assert constant.constant_data is not None
        if constant.dtype == F16:
            return self._b.const(LazyConstant.from_value(constant.constant_data).append_step(Step("cast", F32)))
        value = np.asarray(op.evaluate(np, dequantize_array(np, constant.value, constant.type)), F32)
        float_constant = self._b.const(LazyConstant(value))  # a distinct node, even if it is small
        if isinstance(op, FakeQuant):
            self.qat_parameters[float_constant] = op
        return float_constant

    def _materialize_constant(self, constant: Node) -> Node | None:
        """Evaluate a lazy `constant` once and align it for BLAS, since calibration reads every weight for every
        sample.
        """
        stored = constant.constant_data
        if stored is None or constant.dtype != F32 or (not isinstance(stored, LazyConstant) and stored.flags.aligned):
            return None
        value = LazyConstant.from_value(stored).compute()
        value = value if value.flags.aligned else value.copy("K")
        release_pages(LazyConstant.from_value(stored).source)
        return self._b.const(value)

    def _rewrite_for_integer_kernel(self, op: Op, inputs: tuple[Node, ...]) -> Node | None:
        b = self._b
        if op is NEG:
            return b.mul(inputs[0], -1.0)
        if op is SQUARE:
            return b.mul(inputs[0], inputs[0])
        divisor = inputs[1].value if op.name == DIV.name else None
        if isinstance(op, Binary) and divisor is not None and np.isfinite(1 / divisor).all():
            return b.emit(replace(MUL, activation=op.activation), inputs[0], b.const(1 / divisor))
        # A pool must keep its input's scale, and a mean may have a finer one. TOCO's runtimes expect the pool.
        if isinstance(op, AveragePool2D) and self._options.quantize != "uint8" and not op.activation:
            return b.reduce(MEAN, inputs[0], (1, 2), keep_dims=True) if op.is_global(inputs[0]) else None
        return None
