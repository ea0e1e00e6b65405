"""Inputs that need all 64 bits of float64 or int64, so that a computation in a narrower dtype is detected."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from batchconv.ir import Graph, Node
from batchconv.ir.types import BOOL, F32, F64, I64, RESULTS, U64
from batchconv.ops.control import ControlFlowOp, While
from batchconv.ops.elementwise import FLOOR_MOD, POW, RIGHT_SHIFT, Cast
from batchconv.ops.reduce import ArgMax
from batchconv.ops.shape import Range, ShapeOf
from batchconv.ops.state import AssignVariable
from batchconv.verify.dataflow import Dataflow
from batchconv.verify.input_generation import Feeds
from gpu_kernels import HostArray

WIDE_DTYPES = frozenset({F64, I64, U64})
NARROWING_HINT = "LiteRT computes float64 in float32. Pass --allow-float64-narrowing to accept that loss."

_TIMESTAMP = 1.7e9  # float32 values of this size are 128 apart
_LARGE_INTEGER = 2**53 + 2**31 + 1  # not representable in float64, int32 or uint32


class PrecisionProbe:
    """Selects the 64-bit inputs of `graph` that hold data, and generates values for them."""

    def __init__(self, graph: Graph, allow_narrowing: bool) -> None:
        self._graph, self._allow_narrowing = graph, allow_narrowing
        self._inputs = {name: x for name, x in graph.inputs.items() if x.dtype in WIDE_DTYPES and self._is_data(x)}

    def generate_feeds(self, valid_feeds: Feeds) -> Iterator[Feeds]:
        """Yield `valid_feeds` with large values that are close together, then with integers across their range."""
        if not self._inputs:
            return
        generator = np.random.default_rng(0)
        clustered, spread = {}, {}
        for name, node in self._inputs.items():
            shape = valid_feeds[name].shape
            if node.dtype == F64:
                clustered[name] = np.asarray(_TIMESTAMP + generator.uniform(0, 60, shape))
            else:
                clustered[name] = np.asarray(_LARGE_INTEGER + generator.integers(0, 10, shape), node.dtype)
                limits = np.iinfo(node.dtype)
                spread[name] = np.asarray(generator.integers(limits.min // 2, limits.max // 2, shape, node.dtype))
        yield valid_feeds | clustered
        if spread:
            yield valid_feeds | spread

    @cached_property
    def wide_nodes(self) -> set[Node]:
        """The nodes that are computed from the selected inputs in 64-bit dtypes alone."""
        return self._find_wide_nodes(*self._inputs.values())

    @cached_property
    def exact_outputs(self) -> set[str]:
        """The float64 outputs whose elements are copies of the elements of inputs and constants."""
        copies = set[Node]()
        for node in self._graph:
            if not node.inputs or (
                node.producer.op.moves_data and copies.issuperset(node.producer.inputs[node.producer.op.data_operands])
            ):
                copies.add(node)
        outputs = self._graph.outputs.items()
        return {name for name, x in outputs if x.dtype == F64 and x in copies and x in self.wide_nodes}

    def _find_wide_nodes(self, *inputs: Node) -> set[Node]:
        return self._dataflow.find_dependents(inputs, lambda x: x.dtype not in WIDE_DTYPES and x.dtype is not RESULTS)

    def _is_data(self, node: Node) -> bool:
        """Whether any value is valid for this input, and the model does more with it than cast it to a narrow dtype."""
        wide_nodes = self._find_wide_nodes(node)
        if self._allow_narrowing and any(x.dtype == F64 for x in wide_nodes):
            return False
        if wide_nodes.isdisjoint(self._wide_operands):
            return False
        if any(isinstance(x.op, While) for x in self._dataflow.find_dependents([node], _is_shape)):
            return False
        return self._dataflow.find_dependents([node], _has_bounded_result).isdisjoint(self._bounded_operands)

    @cached_property
    def _dataflow(self) -> Dataflow:
        return Dataflow(self._graph)

    @cached_property
    def _wide_operands(self) -> set[Node]:
        """The outputs, and the operands of ops that compute."""
        consumers = [x for x in self._graph.walk() if not (x.op.moves_data or isinstance(x.op, Cast | ShapeOf))]
        return {
            *self._graph.outputs.values(),
            *(x for node in consumers for x in node.inputs if x.dtype is not RESULTS),
        }

    @cached_property
    def _bounded_operands(self) -> set[Node]:
        """The operands that are indices, sizes, exponents or shift counts."""
        operands = set[Node]()
        for node in self._graph.walk():
            if isinstance(node.op, Range):
                operands.update(node.inputs)
            elif node.op in (POW, RIGHT_SHIFT):
                operands.add(node.inputs[1])
            elif not isinstance(node.op, ControlFlowOp | AssignVariable):
                data_indices = range(len(node.inputs))[node.op.data_operands]
                operands.update(x for i, x in enumerate(node.inputs) if i not in data_indices and x.dtype.kind in "iu")
        return operands


def round_overflow_to_infinity(expected: HostArray) -> HostArray:
    """Return `expected` with infinity for float64 values beyond float32's range, as rounding to float32 gives."""
    return np.where(np.isinf(expected.astype(F32)), np.inf, expected) if expected.dtype == F64 else expected


def _is_shape(node: Node) -> bool:
    return isinstance(node.op, ShapeOf)


def _has_bounded_result(node: Node) -> bool:
    is_remainder = node.op == FLOOR_MOD and node.inputs[1].is_constant
    return is_remainder or node.dtype == BOOL or isinstance(node.op, ShapeOf | ArgMax)
