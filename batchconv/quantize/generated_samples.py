"""Samples for the accuracy guard when a weight-only mode has no calibration data."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from batchconv.interpreter.cost_model import estimate_evaluation_cost, get_known_size
from batchconv.ir import Graph, Input, Node
from batchconv.ir.types import FLOATS
from batchconv.ops.audio import Mfcc
from batchconv.ops.elementwise import Cast
from batchconv.quantize.graphs import UseMap
from batchconv.quantize.samples import Sample
from gpu_kernels import HostArray

# Yields candidate inputs by name, with floats in [-1, 1]. Only evaluation determines whether a candidate is valid.
InputGenerator = Callable[[Graph], Iterable[Mapping[str, HostArray]]]

_COST_BUDGET = 2e7  # of one evaluation of all samples, in the units of `estimate_evaluation_cost`
_INT4_COST_BUDGET = 2e8
_MAX_COST = 3e10  # of one sample
_MAX_TENSOR_SIZE = 1 << 28
_MAX_SAMPLE_COUNT = 16
_MAX_INDEX = 100
_LARGE_GAIN = 4  # standardized features reach about this magnitude
_SAMPLE_RATE = 16_000


def generate_sample_sets(
    graph: Graph, generate_inputs: InputGenerator, has_int4_weights: bool
) -> Iterator[tuple[list[Sample], list[Sample]]]:
    """Yield pairs of sample sets, to be tried in turn until `graph` accepts one.

    The first of a pair fits the cost budget, or has one sample. The second extends it, to confirm a search.
    int4 weights alone have about 21 dB, close to the default floor, so they get more samples, at two scales.
    """
    if any(node.inputs and get_known_size(node) > _MAX_TENSOR_SIZE for node in graph.walk()):
        return
    users = UseMap(graph).users
    index_inputs = {node for node in graph.inputs.values() if _is_cast_to_integer(node, users)}
    rate_inputs = [node for node in graph.inputs.values() if _is_sample_rate(node, users)]
    for feeds in generate_inputs(graph):
        base = {node: feeds[name] for name, node in graph.inputs.items()}
        base |= {node: np.full_like(base[node], _SAMPLE_RATE) for node in rate_inputs}
        if (cost := estimate_evaluation_cost(graph, list(base.values()))) > _MAX_COST:
            continue
        count = min(max(int((_INT4_COST_BUDGET if has_int4_weights else _COST_BUDGET) / cost), 1), _MAX_SAMPLE_COUNT)
        for scaled_inputs in (index_inputs, set[Node]()) if index_inputs else (index_inputs,):
            rng, samples = np.random.default_rng(0), []
            for index in range(3 * count):
                gain = _LARGE_GAIN if has_int4_weights and index % 4 > 1 else 1
                samples.append(
                    [_generate_variant(node, x, index, gain, node in scaled_inputs, rng) for node, x in base.items()]
                )
            yield samples[:count], samples[: 2 * count] + [list(map(_scale_to_pixels, x)) for x in samples[2 * count :]]


def _is_image(array: HostArray) -> bool:
    return array.dtype in FLOATS and array.ndim == 4 and array.shape[-1] in (1, 3, 4)


def _scale_to_pixels(array: HostArray) -> HostArray:
    """Scale a float image to [0, 255], since a graph does not specify its input range."""
    return np.abs(array) * 255 if _is_image(array) else array


def _generate_variant(
    node: Node, array: HostArray, sample_index: int, gain: int, is_index: bool, rng: np.random.Generator
) -> HostArray:
    assert isinstance(node.op, Input)
    if array is node.op.default or not array.ndim:
        return array
    array = rng.permutation(array.ravel()).reshape(array.shape)
    if node.dtype not in FLOATS:
        return array
    if is_index:
        return np.floor(np.abs(array) * _MAX_INDEX)
    # Rounding errors of weights add up on non-negative inputs, such as pixels, and cancel on zero-mean ones.
    array = array if sample_index % 2 else np.abs(array)
    return array if _is_image(array) else array * gain


def _is_cast_to_integer(node: Node, users: Mapping[Node, list[Node]]) -> bool:
    """Return whether `node` holds integers as floats, like token IDs, which in [-1, 1] would all be 0."""
    return node.dtype in FLOATS and any(
        user.dtype.kind in "iu" if user.op.name == Cast.name else user.op.is_view and _is_cast_to_integer(user, users)
        for user in users[node]
    )


def _is_sample_rate(node: Node, users: Mapping[Node, list[Node]]) -> bool:
    return node.dtype.kind == "i" and any(user.op.name == Mfcc.name for user in users[node])
