"""Constant folding. Small results are computed eagerly; large elementwise results become lazy constants."""

import math
from typing import Any

import numpy as np

from batchconv.builder.context import Context, Pass
from batchconv.diagnostics import DiagnosticError
from batchconv.interpreter import Interpreter, InvalidValues
from batchconv.ir import Node
from batchconv.ir.dims import is_static, normalize_axis
from batchconv.ir.types import FLOATS, RESULTS
from batchconv.ops.elementwise import EXP, LOG, NEG, RELU, RELU6, RELU_N1_TO_1, RSQRT, SQRT, SQUARE, Activated, Cast
from batchconv.ops.reduce import REDUCE_MAX, REDUCE_MIN, SUM, Reduce
from batchconv.ops.shape import Reshape
from gpu_kernels import REDUCTIONS, HostArray, LazyConstant, Step

MIN_LAZY_ELEMENTS = 1 << 14
_MAX_LAZY_STEPS = 32
_FREE_GROWTH_ELEMENTS = 1 << 16
_GROWTH_FACTOR = 4
_GROWTH_BUDGET_ELEMENTS = 1 << 24
_MAX_WORK = 1e10  # a few seconds
_MAX_SCRATCH_ELEMENTS = 1 << 26

# The ops of TOCO's ResolveConstantUnaryOperator. They fold like all others, and are reported under its name.
_TOCO_UNARY = (
    Cast,
    EXP,
    LOG,
    NEG,
    RSQRT,
    SQRT,
    SQUARE,
    SUM,
    REDUCE_MIN,
    REDUCE_MAX,
    Reshape,
    RELU,
    RELU_N1_TO_1,
    RELU6,
)
_PASS_BY_OP_NAME = dict.fromkeys((op.name for op in _TOCO_UNARY), Pass.RESOLVE_CONSTANT_UNARY_OPERATOR)


class ConstantFolder:
    def __init__(self, context: Context) -> None:
        self._context, self._device, self._applied_counts = context, context.device, context.remarks.applied_counts
        self._results: dict[Node, Any] = {}

    def fold(self, node: Node) -> HostArray | LazyConstant | None:
        """Return the value of `node`, or None if an operand is not constant or folding exceeds a size or cost limit."""
        producer = node.producer
        op, stored_elements = producer.op, 0
        for operand in producer.inputs:
            if operand.constant_data is None or (operand.type.quant and not op.is_view):
                return None
            stored_elements += operand.constant_data.size
        if not (op.pure and op.foldable and producer.inputs) or node.dtype is RESULTS:
            return None
        size = math.prod(node.shape) if is_static(node.shape) else 0
        if size > _FREE_GROWTH_ELEMENTS and not self._reserve_growth(node, size, producer.inputs):
            return None
        if not (op.elementwise or op.moves_data) and self._is_too_costly(producer, size):
            return None
        self._applied_counts[_PASS_BY_OP_NAME.get(op.name, Pass.FOLD_CONSTANTS), op.name] += 1
        try:
            if producer is not node:
                if producer not in self._results:
                    self._results[producer] = self._evaluate(producer)
                return np.asarray(node.op.evaluate(np, self._results[producer]), node.dtype)
            for_device = stored_elements >= MIN_LAZY_ELEMENTS or self._device.choice == "cuda"
            if for_device and (value := self._fold_on_device(node)) is not None:
                return value
            result: HostArray = self._evaluate(node)
        except InvalidValues as error:
            raise DiagnosticError(error.reason) from error
        return result

    def _reserve_growth(self, node: Node, size: int, operands: tuple[Node, ...]) -> bool:
        """Check and charge the growth budget, which stops a small file from doubling a constant repeatedly."""
        stored = sum(operand.constant_data.size for operand in set(operands) if operand.constant_data is not None)
        growth = max(size - stored, 0)
        if size > _GROWTH_FACTOR * stored or self._context.folded_growth + growth > _GROWTH_BUDGET_ELEMENTS:
            reason = f"folding would turn {stored} stored values into {size}"
            self._context.remarks.record_missed(Pass.FOLD_CONSTANTS, node.origin, reason)
            return False
        self._context.folded_growth += growth
        return True

    def _is_too_costly(self, node: Node, size: int) -> bool:
        cost = node.op.estimate_cost([x.constant_data.shape for x in node.inputs if x.constant_data is not None], size)
        if too_costly := cost.work > _MAX_WORK or cost.scratch_size > _MAX_SCRATCH_ELEMENTS:
            self._context.remarks.record_missed(
                Pass.FOLD_CONSTANTS, node.origin, "the evaluation cost exceeds the limit for folding"
            )
        return too_costly

    def _evaluate(self, node: Node) -> Any:
        return Interpreter().evaluate_node(node, list(map(self._materialize, node.inputs)))

    def _materialize(self, node: Node) -> Any:
        return (
            self._device.evaluate(node.constant_data)
            if isinstance(node.constant_data, LazyConstant)
            else node.constant_data
        )

    def _fold_on_device(self, node: Node) -> HostArray | LazyConstant | None:
        op, (first, *rest) = node.op, node.inputs
        assert first.constant_data is not None
        if op.is_view and isinstance(first.constant_data, LazyConstant):
            others = [self._materialize(operand) for operand in rest]
            return first.constant_data.rearrange_elements(lambda array: np.asarray(op.evaluate(np, array, *others)))
        if isinstance(op, Reduce) and op.function in REDUCTIONS and node.dtype in FLOATS and is_static(node.shape):
            axes = tuple({normalize_axis(axis, first.rank) for axis in rest[0].require_ints("axes")})
            return (
                self._device.reduce(op.function, LazyConstant.from_value(first.constant_data), axes)
                .reshape(node.shape)
                .astype(node.dtype)
            )
        if op.kernel is not None and not node.dtype.hasobject and not first.dtype.hasobject:
            lazy_constant = self._extend_lazy_constant(node, op.kernel)
            stays_lazy = lazy_constant.size >= MIN_LAZY_ELEMENTS and len(lazy_constant.steps) < _MAX_LAZY_STEPS
            return lazy_constant if stays_lazy else self._device.evaluate(lazy_constant)
        return None

    def _extend_lazy_constant(self, node: Node, kernel: str) -> LazyConstant:
        """Return the lazy constant of the larger operand of `node`, with `kernel` appended."""
        larger_operand = max(node.inputs, key=lambda operand: LazyConstant.from_value(operand.constant_data).size)  # type: ignore[arg-type]
        shape = node.shape
        assert larger_operand.constant_data is not None and is_static(shape)
        lazy_constant, step = LazyConstant.from_value(larger_operand.constant_data), Step(kernel, node.dtype)
        if len(node.inputs) == 2:
            operand_first = larger_operand is not node.inputs[0]
            step = Step(kernel, node.dtype, self._materialize(node.inputs[0 if operand_first else 1]), operand_first)
        if lazy_constant.shape != shape:
            lazy_constant = lazy_constant.rearrange_elements(lambda array: np.broadcast_to(array, shape))
        lazy_constant = lazy_constant.append_step(step)
        if isinstance(node.op, Activated) and node.op.activation:
            lazy_constant = lazy_constant.append_step(Step(node.op.activation.kernel, node.dtype))
        return lazy_constant
