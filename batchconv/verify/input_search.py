"""Searching for generated inputs that are valid, and that give every output a finite value to compare."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from batchconv.diagnostics import ConversionError, Origin
from batchconv.interpreter import InvalidValues
from batchconv.ir import Graph, Node
from batchconv.ir.dims import is_static
from batchconv.ir.types import FLOATS
from batchconv.ops.elementwise import ADD, DIV, MUL, SUB
from batchconv.ops.linear import LocalResponseNormalization
from batchconv.ops.shape import ShapeOf
from batchconv.verify.comparison import compute_difference
from batchconv.verify.dataflow import Dataflow
from batchconv.verify.input_generation import WINDOW_OPS, Feeds, generate_random_inputs, generate_range_variants
from batchconv.verify.models_under_test import INTERNAL_ERROR_HINT, create_verification_error
from gpu_kernels import HostArray


class InputSearch:
    """Yields candidate feeds until each output has been finite once. Call `record_outputs` for each valid one."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._valid_feeds: Feeds | None = None
        self._nonfinite_outputs = list(graph.outputs)
        self._constant_outputs: set[str] = set()  # not finite by design, such as a mask that is filled with -inf

    def __iter__(self) -> Iterator[Feeds]:
        for feeds in self._generate_candidates():
            yield feeds
            if self._valid_feeds is not None and not self._nonfinite_outputs:
                return

    def _generate_candidates(self) -> Iterator[Feeds]:
        for feeds in generate_random_inputs(self._graph):
            yield feeds
            if feeds is self._valid_feeds:
                yield from generate_range_variants(self._graph, feeds)

    def record_outputs(self, feeds: Feeds, outputs: Mapping[Any, HostArray]) -> bool:
        """Return whether to compare on `feeds`: they are the first valid inputs, or make another output finite."""
        remaining = [name for name in self._nonfinite_outputs if _has_no_finite_value(outputs[name])]
        self._constant_outputs |= {name for name in remaining if self._graph.outputs[name] not in self._varying_nodes}
        is_useful = self._valid_feeds is None or len(remaining) < len(self._nonfinite_outputs)
        self._nonfinite_outputs = [name for name in remaining if name not in self._constant_outputs]
        if self._valid_feeds is None:
            self._valid_feeds = feeds
        return is_useful

    def check_constant_outputs(self, actual: Mapping[Any, HostArray], expected: Mapping[Any, HostArray]) -> None:
        """Other comparisons ignore the elements that are not finite, and these outputs have no others."""
        for name in sorted(self._constant_outputs):
            if (
                _has_no_finite_value(expected[name])
                and (mismatch := compute_difference(actual[name], expected[name], True)).error
            ):
                raise create_verification_error(Origin(name, "output"), mismatch.description, INTERNAL_ERROR_HINT)

    def get_failure(self) -> ConversionError | None:
        """Return the error for an output that valid inputs never made finite, if there is one."""
        if self._valid_feeds is None or not self._nonfinite_outputs:
            return None
        return create_verification_error(
            Origin(self._nonfinite_outputs[0], "output"),
            "the source gives this output no finite value on any generated input, so nothing can be compared",
            "Check the weights for NaN, or pass real inputs and their outputs with --recorded IO.npz.",
        )

    @cached_property
    def _varying_nodes(self) -> set[Node]:
        sources = [node for node in self._graph.inputs.values() if 0 not in node.shape]
        sources += [node for node in self._graph.walk() if node.inputs and not node.op.pure]
        nan_nodes = _find_nan_nodes(self._graph)

        def is_value_independent(node: Node) -> bool:
            return isinstance(node.op, ShapeOf) or 0 in node.shape or node in nan_nodes

        return Dataflow(self._graph).find_dependents(sources, is_value_independent)


def _find_nan_nodes(graph: Graph) -> set[Node]:
    """Return nodes that are provably NaN in every element for every input, which makes them constants."""
    nan_nodes = set[Node]()
    for node in graph:
        if node.is_constant:
            is_nan = node.dtype in FLOATS and 0 not in node.shape and bool(np.isnan(np.asarray(node.value)).all())
        elif isinstance(op := node.op, LocalResponseNormalization):  # a fractional power of a negative number
            is_nan = op.bias < 0 and op.alpha <= 0 and op.beta % 1 != 0
        else:
            is_nan = op in (ADD, SUB, MUL, DIV) and not nan_nodes.isdisjoint(node.inputs)
        if is_nan:
            nan_nodes.add(node)
    return nan_nodes


def _has_no_finite_value(output: HostArray) -> bool:
    return output.dtype in FLOATS and bool(output.size) and not np.isfinite(output).any()


def require_window_fits(node: Node, value: Any) -> Any:
    """An observer. TensorFlow may give an empty result where the converted model fails by design."""
    if isinstance(node.op, WINDOW_OPS) and 0 in value.shape[1:-1] and not is_static(node.shape[1:-1]):
        raise InvalidValues(node.origin, "the input is smaller than the window")
    return value
