"""Comparing every tensor that both graphs have, and continuing from the value of the model under test.

Rounding errors then cannot accumulate or change an ArgMax, so any remaining mismatch is a bug.
"""

from collections.abc import Callable, Mapping, Set
from functools import cached_property
from typing import Any

import numpy as np

from batchconv.ir import Graph, Node
from batchconv.ir.quantized_arrays import dequantize_array
from batchconv.ir.types import F64, FLOATS, RESULTS
from batchconv.ops.elementwise import Cast
from batchconv.ops.state import ReadVariable
from batchconv.verify.comparison import QUANTIZED_NOISE, Difference, compute_difference, compute_relative_noise
from batchconv.verify.dataflow import is_random_draw
from batchconv.verify.input_generation import Feeds
from batchconv.verify.models_under_test import INTERNAL_ERROR_HINT, create_verification_error, list_nested_nodes
from batchconv.verify.precision import NARROWING_HINT, round_overflow_to_infinity
from gpu_kernels import HostArray

_QUANTIZED_TOLERANCE = 1 / 64  # of an integer type's range, for one op
_MAX_BOUNDARY_FRACTION = 1 / 500  # of the elements of a discontinuous op, which may lie on a boundary
_HYBRID_PRECISION_HINT = (
    "8 bits may be too few for this layer's input. Give --calibration to measure that, or use --keep-float."
)


class PerTensorComparator:
    """The observer of one call of the reference graph."""

    def __init__(
        self,
        counterparts: Mapping[Node, int],
        actual_tensors: Mapping[str | int, Any],
        tolerance: float,
        random: Set[Node],
    ) -> None:
        """`random` holds the reference's nodes that depend on a random draw."""
        self.max_error = 0.0
        self.uncompared: set[Node] = set()  # dependents of draws that the model under test does not expose
        self._counterparts, self._actual_tensors, self._tolerance, self._random = (
            counterparts,
            actual_tensors,
            tolerance,
            random,
        )
        self._undefined: set[Node] = set()  # dependents of NaN, on which kernels differ: Relu gives 0 in some
        self._after_discontinuity: set[Node] = set()  # they follow a discontinuity, with no comparison since
        self._diverged: set[Node] = set()  # uncompared nodes that keep the reference's value
        self._from_float64: set[Node] = set()  # float64 nodes, and their dependents up to the next comparison

    def observe(self, node: Node, value: Any) -> Any:
        undefined = not self._undefined.isdisjoint(node.inputs)
        follows_discontinuity = node.op.discontinuous or not self._after_discontinuity.isdisjoint(node.inputs)
        if node.dtype == F64 or not self._from_float64.isdisjoint(node.inputs):
            self._from_float64.add(node)
        if node in self._random and (self._has_hidden_draws(node) or not self._diverged.isdisjoint(node.inputs)):
            self.uncompared.add(node)
            self._diverged.add(node)
        if (actual := self._actual_tensors.get(self._counterparts.get(node, -1))) is not None:
            is_draw = is_random_draw(node) and actual.shape == value.shape
            if not (is_draw or node in self.uncompared):
                self._compare(
                    node, self._mask_allowed_differences(node, actual, value, follows_discontinuity), value, undefined
                )
            value, undefined, follows_discontinuity = self._select_value(node, actual, value), False, False
            self._diverged.discard(node)
            if node.dtype != F64:
                self._from_float64.discard(node)
        if undefined or (node.dtype in FLOATS and np.isnan(value).any()):
            self._undefined.add(node)
        if follows_discontinuity:
            self._after_discontinuity.add(node)
        return value

    def _has_hidden_draws(self, node: Node) -> bool:
        """Whether a random `node` is a result of a subgraph that draws, or a variable that one may have assigned."""
        if node.dtype is RESULTS:
            return False
        reads_state = any(isinstance(x.op, ReadVariable) for x in (node, *list_nested_nodes(node.producer)))
        has_draws = bool(node.producer.op.subgraphs) and node.producer.op.random
        return has_draws or (reads_state and self._has_nested_draws)

    @cached_property
    def _has_nested_draws(self) -> bool:
        return any(
            is_random_draw(node) and node not in self._counterparts
            for node in self._random
            if node.dtype is not RESULTS
        )

    def _compare(self, node: Node, actual: HostArray, expected: HostArray, undefined: bool) -> None:
        mismatch, limit = self._measure_error(node, actual, expected)
        if mismatch.error > limit and not undefined:
            self._report_mismatch(node, mismatch)
        else:
            self.max_error = max(self.max_error, min(mismatch.error, limit))

    def _report_mismatch(self, node: Node, mismatch: Difference) -> None:
        hint = (
            _HYBRID_PRECISION_HINT
            if _is_hybrid(node)
            else NARROWING_HINT
            if node in self._from_float64
            else INTERNAL_ERROR_HINT
        )
        raise create_verification_error(
            node.origin, f"this is the first mismatching tensor: {mismatch.description}", hint
        )

    def _select_value(self, node: Node, actual: HostArray, expected: HostArray) -> HostArray:
        """Return the value from which the reference continues."""
        return actual.astype(expected.dtype)

    def _mask_allowed_differences(
        self, node: Node, actual: HostArray, expected: HostArray, follows_discontinuity: bool
    ) -> HostArray:
        """Return `actual`, with the values of `expected` at the indices where a difference is allowed."""
        if actual.shape != expected.shape:
            return actual
        if any(x.op.has_uninitialized_outputs for x in node.inputs if x.dtype is RESULTS):
            actual = np.where(expected == 0, expected, actual)
        if (
            follows_discontinuity
            and expected.dtype.kind in "biuf"
            and (count := int(expected.size * _MAX_BOUNDARY_FRACTION))
        ):
            outlier_indices = np.argpartition(np.abs(actual.astype(np.float64) - expected), -count, axis=None)[-count:]
            actual = actual.copy()
            actual.flat[outlier_indices] = expected.flat[outlier_indices]
        return actual

    def _measure_error(self, node: Node, actual: HostArray, expected: HostArray) -> tuple[Difference, float]:
        """Return the error of `node` and its tolerance."""
        if node.type.quant and actual.shape == expected.shape:
            steps = int(np.abs(actual.astype(np.int64) - expected).max(initial=0))
            if node.op.intermediates and steps / 256 > _QUANTIZED_TOLERANCE:  # a fused LSTM feeds its rounding back
                return compute_relative_noise(
                    *(dequantize_array(np, x, node.type) for x in (actual, expected))
                ), QUANTIZED_NOISE
            return Difference(
                steps / 256**node.dtype.itemsize, f"the maximum error is {steps} quantization steps"
            ), _QUANTIZED_TOLERANCE
        if _is_hybrid(node):
            # a hybrid kernel quantizes its input at run time
            return compute_relative_noise(actual, expected), 2 * QUANTIZED_NOISE
        return compute_difference(actual, expected), self._tolerance


class SubgraphComparator(PerTensorComparator):
    """For quantized loops and branches, in which noise can change an ArgMax and then every later iteration.

    Where such a result differs, `check_subgraph` compares the subgraphs themselves, on the first and last arguments
    that the reference gave them. It returns the error, or None if the subgraph cannot be run alone.
    """

    def __init__(
        self,
        *arguments: Any,
        graph: Graph,
        unstable: Set[Node],
        check_subgraph: Callable[[Graph, list[Feeds]], float | None],
    ) -> None:
        super().__init__(*arguments)
        self._unstable, self._check_subgraph = unstable, check_subgraph
        self._parameters = {x for node in graph for subgraph in node.op.subgraphs for x in subgraph.inputs.values()}
        self._first_arguments: dict[Node, HostArray] = {}
        self._last_arguments: dict[Node, HostArray] = {}
        self._checked: set[Node] = set()

    def observe(self, node: Node, value: Any) -> Any:
        if node in self._parameters:
            self._first_arguments.setdefault(node, value)
            self._last_arguments[node] = value
        return super().observe(node, value)

    def _report_mismatch(self, node: Node, mismatch: Difference) -> None:
        if node not in self._unstable or not node.producer.op.subgraphs or not self._check_subgraphs(node.producer):
            super()._report_mismatch(node, mismatch)

    def _check_subgraphs(self, node: Node) -> bool:
        for subgraph in () if node in self._checked else node.op.subgraphs:
            if self._first_arguments.keys() >= set(subgraph.inputs.values()):  # else the branch was not taken
                arguments = self._first_arguments, self._last_arguments
                calls = [{name: values[x] for name, x in subgraph.inputs.items()} for values in arguments]
                if (error := self._check_subgraph(subgraph, calls)) is None:
                    return False
                self.max_error = max(self.max_error, error)
        self._checked.add(node)
        return True


class PrecisionComparator(PerTensorComparator):
    """Compares only `wide_nodes` and their consumers, since narrower dtypes may overflow on a probe's values.

    The reference keeps its 64-bit values: the tested model's would hide the loss that a subtraction exposes.
    """

    def __init__(self, *arguments: Any, wide_nodes: Set[Node]) -> None:
        super().__init__(*arguments)
        self._wide_nodes = wide_nodes
        self._pending: set[Node] = set()  # computed from wide nodes, with no comparison since

    def observe(self, node: Node, value: Any) -> Any:
        if node in self._wide_nodes or not self._pending.isdisjoint(node.inputs):
            self._pending.add(node)
        return super().observe(node, value)

    def _compare(self, node: Node, actual: HostArray, expected: HostArray, undefined: bool) -> None:
        if node in self._pending and not _is_cast_overflow(node, expected):
            super()._compare(node, actual, round_overflow_to_infinity(expected), undefined)
        if node not in self._wide_nodes:
            self._pending.discard(node)

    def compare_output(self, node: Node, actual: HostArray, expected: HostArray) -> None:
        """An output has no counterpart if it is an input, or if the passes replaced it with one."""
        if node not in self._counterparts and node not in self.uncompared:
            self._compare(node, actual, expected, node in self._undefined)

    def _report_mismatch(self, node: Node, mismatch: Difference) -> None:
        super()._report_mismatch(
            node, mismatch._replace(description=f"on inputs that need 64 bits, {mismatch.description}")
        )

    def _select_value(self, node: Node, actual: HostArray, expected: HostArray) -> HostArray:
        keeps_reference_value = node in self._wide_nodes and not _is_cast_overflow(node, expected)
        return expected if keeps_reference_value else super()._select_value(node, actual, expected)


def _is_cast_overflow(node: Node, expected: HostArray) -> bool:
    """Whether `node` casts a float to an integer that cannot hold it, which is undefined behaviour."""
    if not (isinstance(node.op, Cast) and node.inputs[0].dtype in FLOATS and node.dtype.kind in "iu"):
        return False
    limits = np.iinfo(node.dtype)
    return node.dtype.itemsize < 4 or bool(np.isin(expected, (limits.min, limits.max)).any())


def _is_hybrid(node: Node) -> bool:
    return node.dtype in FLOATS and any(
        x.type.quant for inner in (node, *_list_producer_nested_nodes(node)) for x in inner.inputs
    )


def _list_producer_nested_nodes(node: Node) -> list[Node]:
    """Return the nodes inside the loop or branch that produces `node`."""
    return [inner for producer in node.inputs[:1] for inner in list_nested_nodes(producer)]
