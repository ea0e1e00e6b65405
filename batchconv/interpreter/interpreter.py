"""The interpreter: it evaluates a graph's nodes in topological order, and owns all state of the evaluation."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from batchconv.diagnostics import DiagnosticError, Origin
from batchconv.interpreter.batching import BatchedValue, NodeEvaluator, evaluate_batched_node
from batchconv.interpreter.limits import Deadline, ResourceLimits, ResourceMeter
from batchconv.ir import ContextualOp, GetResult, Graph, Node, Op
from batchconv.ir.quantized_arrays import dequantize_array, quantize_array
from batchconv.ir.types import RESULTS
from batchconv.ops.slicing import Gather
from gpu_kernels import Array, ArrayModule, HostArray, LazyConstant, release_pages, to_device

# Receives each node with its value, and returns the value that the node's users get.
Observer = Callable[[Node, Any], Any]
# Returns the real-valued results of an op that batchconv has no implementation of.
OpaqueOpRunner = Callable[[Op, ArrayModule, Sequence[Array]], Any]

_MIN_RELEASED_BYTES = 1 << 20


class InvalidValues(Exception):
    """The op at `origin` rejects its operands, for example because an index is out of range."""

    def __init__(self, origin: Origin, reason: str) -> None:
        super().__init__(f"{origin}: {reason}")
        self.origin, self.reason = origin, reason


class Interpreter:
    """Evaluates graphs. Variables, tables, the random generator and resource usage persist between calls.

    Args:
        xp: The array module, NumPy or CuPy.
        observer: Called for every node, including those of nested graphs. It may be replaced between calls.
        seed: The seed of the random ops.
        deadline: Checked in each loop iteration and, if there are `limits`, before each node.
        limits: Checked before each node. Exceeding them raises `ResourceLimitError`.
        opaque_op_runner: Without one, an opaque op raises `NotImplementedError`.
    """

    def __init__(
        self,
        xp: ArrayModule = np,
        *,
        observer: Observer | None = None,
        seed: int = 0,
        deadline: Deadline | None = None,
        limits: ResourceLimits | None = None,
        opaque_op_runner: OpaqueOpRunner | None = None,
    ) -> None:
        self.xp, self.observer, self.deadline = xp, observer, deadline
        self.state: dict[Hashable, Any] = {}
        self._seed, self._opaque_op_runner = seed, opaque_op_runner
        self._meter = None if limits is None else ResourceMeter(limits)
        self._device_constants: dict[Node, Array] = {}

    @cached_property
    def generator(self) -> "np.random.Generator":  # quoted, so that numpy.random is imported only when used
        return np.random.default_rng(self._seed)

    def run(self, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
        """Return the outputs for `inputs`, both in the graph's order. Quantized values are the stored integers."""
        return self._evaluate_graph(
            graph, inputs, self.evaluate_node if self._meter is None else self._evaluate_within_limits
        )

    def run_batch(self, graph: Graph, samples: Sequence[Sequence[HostArray]]) -> list[Any]:
        """Evaluate `samples` of equal shapes together. More than one sample requires `can_batch(graph)`.

        An output or observed value is a `BatchedValue`, or an array that holds for all samples.
        """
        xp = self.xp
        if len(samples) == 1:
            return self.run(graph, [xp.asarray(array) for array in samples[0]])
        inputs = [BatchedValue(xp.stack([xp.asarray(array) for array in column])) for column in zip(*samples)]
        evaluate_node = self.evaluate_node if self._meter is None else self._evaluate_within_limits
        return self._evaluate_graph(graph, inputs, partial(evaluate_batched_node, xp, evaluate_node))

    def run_opaque_op(self, op: Op, operands: Sequence[Array]) -> Any:
        if self._opaque_op_runner is None:
            raise NotImplementedError("an opaque op cannot be evaluated without an opaque_op_runner")
        return self._opaque_op_runner(op, self.xp, operands)

    def check_deadline(self) -> None:
        if self.deadline is not None:
            self.deadline.get_remaining_seconds()

    def evaluate_node(self, node: Node, operands: Sequence[Any]) -> Any:
        """Return the value of `node` for `operands`, without observing it or checking limits."""
        xp, op = self.xp, node.op
        if xp is not np and node.constant_data is not None:
            if node not in self._device_constants:
                self._device_constants[node] = to_device(xp, LazyConstant.from_value(node.constant_data).compute())
            return self._device_constants[node]
        try:
            if is_simulated := _needs_quantization_simulation(node):
                operands = [dequantize_array(xp, array, x.type) for array, x in zip(operands, node.inputs)]
            value = op.execute(self, *operands) if isinstance(op, ContextualOp) else op.evaluate(xp, *operands)
            if is_simulated and node.type.results:
                value = [quantize_array(xp, result, type) for result, type in zip(value, node.type.results)]
            elif is_simulated:
                value = quantize_array(xp, value, node.type)
        except (IndexError, TypeError, ValueError, OverflowError) as error:
            raise InvalidValues(node.origin, str(error)) from error
        except DiagnosticError as error:
            raise InvalidValues(node.origin, error.reason) from error
        return value if node.dtype is RESULTS else xp.asarray(value, node.dtype)

    def _evaluate_within_limits(self, node: Node, operands: Sequence[Any]) -> Any:
        """Evaluate `node` if that stays within the limits and the deadline."""
        if not node.inputs or self._meter is None:
            return self.evaluate_node(node, operands)
        self._meter.record_node_cost(node, operands)
        self.check_deadline()
        value = self.evaluate_node(node, operands)
        self._meter.track_value(value)
        return value

    def _evaluate_graph(self, graph: Graph, inputs: Sequence[Any], evaluate_node: NodeEvaluator) -> list[Any]:
        observer = self.observer
        values: dict[Node, Any] = dict(zip(graph.inputs.values(), inputs, strict=True))
        remaining_uses = dict(graph.use_counts)
        for node in graph:
            value = values[node] if node in values else evaluate_node(node, [values[x] for x in node.inputs])
            values[node] = observer(node, value) if observer else value
            for operand in node.inputs:
                remaining_uses[operand] -= 1
                if not remaining_uses[operand]:
                    del values[operand]
                    if operand.constant_data is not None and operand.constant_data.nbytes >= _MIN_RELEASED_BYTES:
                        release_pages(LazyConstant.from_value(operand.constant_data).source)
        return [values[node] for node in graph.outputs.values()]


def _needs_quantization_simulation(node: Node) -> bool:
    """Return whether `node` is computed in float, between dequantizing its operands and quantizing its results."""
    for operand in node.inputs:
        if operand.type.quant:
            break
    else:
        return node.type.quant is not None and node.constant_data is None and not isinstance(node.op, GetResult)
    selects_elements = node.op.is_view or isinstance(node.op, Gather)  # avoids dequantizing a whole embedding table
    return not (node.op.subgraphs or (selects_elements and node.inputs[0].type.quant == node.type.quant))
