"""Verification inputs: synthetic, or recorded by the user."""

import math
import os
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from batchconv.diagnostics import DiagnosticError
from batchconv.interpreter import ResourceLimitError
from batchconv.ir import Dim, Graph, Input, Node, SymbolicDim, TensorType
from batchconv.ir.dims import are_compatible
from batchconv.ir.quantized_arrays import dequantize_array
from batchconv.ir.types import BOOL, FLOATS, STRING, narrow_int64_array
from batchconv.ops.convolution import Conv2D, Conv3D, Convolution, DepthwiseConv2D, Pool2D
from batchconv.ops.linear import FullyConnected
from batchconv.ops.quantization import Quantize
from batchconv.verify.limits import MAX_LIVE_BYTES
from gpu_kernels import HostArray

Feeds = dict[str, HostArray]
WINDOW_OPS = (Convolution, Conv3D, Pool2D)


class _InputConfig(NamedTuple):
    batch: int  # for an unknown first dimension
    length: int  # for the other unknown dimensions
    integers: tuple[int, int]  # the inclusive minimum and maximum
    min_float: float = -1  # the maximum is 1


# From the best coverage to the most likely to be valid.
_INPUT_CONFIGS = (
    _InputConfig(2, 32, (0, 9)),
    _InputConfig(1, 32, (0, 2), 0.1),
    _InputConfig(2, 3, (1, 2)),
    _InputConfig(1, 64, (1, 1)),
    _InputConfig(3, 3, (0, 1)),
    _InputConfig(1, 224, (0, 0)),
    _InputConfig(1, 1, (1, 1), 0.1),
    _InputConfig(1, 1, (0, 0)),
)
_LONG_LENGTHS = (1024, 32768)  # for the windows of audio models
# For outputs that are not finite on the ranges above, such as log(x - 5), acosh(x) or sqrt(-x).
_VALUE_RANGES = ((0.1, 1), (1, 2), (5, 10), (50, 100), (1e3, 2e3), (1e6, 2e6), (1e-3, 1e-2), (-1, -0.1), (-100, -50))
_MAX_ELEMENTS = MAX_LIVE_BYTES // 16
_MAX_DYNAMIC_ELEMENTS = 1 << 18
_MIN_SHUFFLED_ELEMENTS = 8  # a smaller input may be a shape or a range
_SINGLE_SAMPLE_ELEMENTS = 1 << 15  # a batch of larger inputs would double the time of a large model


def generate_random_inputs(graph: Graph) -> Iterator[Feeds]:
    """Yield distinct seeded inputs. Only evaluating `graph` determines whether one is valid."""
    used_keys, kinds = [], {"i" if node.dtype.kind == "u" else node.dtype.kind for node in graph.inputs.values()}
    for config, channel_counts in _list_input_configs(graph):
        shapes = {name: _choose_shape(node, config, channel_counts) for name, node in graph.inputs.items()}
        config_key = shapes, "i" in kinds and config.integers, "f" in kinds and config.min_float
        if config_key not in used_keys and sum(map(math.prod, shapes.values())) <= _MAX_ELEMENTS:
            used_keys.append(config_key)
            generator = np.random.default_rng(0)
            yield {name: _generate_array(node, shapes[name], config, generator) for name, node in graph.inputs.items()}
    if not used_keys:
        raise ResourceLimitError(f"the model's inputs have more than {_MAX_ELEMENTS:,} elements")


def _list_input_configs(graph: Graph) -> Iterator[tuple[_InputConfig, Mapping[Dim, int]]]:
    """Yield each input configuration with the lengths to use for particular unknown dimensions."""
    yield from ((config, {}) for config in _INPUT_CONFIGS)
    channel_counts = _find_channel_counts(graph)
    yield from ((config, channel_counts) for config in _INPUT_CONFIGS)
    if any(isinstance(node.op, WINDOW_OPS) for node in graph.walk()):
        yield from ((_InputConfig(1, length, (0, 1)), channel_counts) for length in _LONG_LENGTHS)


def _find_channel_counts(graph: Graph) -> dict[Dim, int]:
    """Return the length of each unknown dimension that the weights of a layer determine."""
    counts: dict[Dim, int] = {}
    for node in graph:
        if isinstance(node.op, Convolution | Conv3D | FullyConnected):
            x, weights, _ = node.op.get_input_weights_bias(node.inputs)
            count = weights.shape[3 if isinstance(node.op, Conv2D | Conv3D) else -1]
            if x.shape and isinstance(x.shape[-1], SymbolicDim) and isinstance(count, int):
                counts[x.shape[-1]] = count // node.op.multiplier if isinstance(node.op, DepthwiseConv2D) else count
    return counts


def generate_range_variants(graph: Graph, feeds: Feeds) -> Iterator[Feeds]:
    """Yield feeds with the shapes of `feeds` and values in other ranges: floats first, then integers too."""
    generator = np.random.default_rng(1)
    numeric = [name for name, x in graph.inputs.items() if not x.type.quant]
    floats = [name for name in numeric if feeds[name].dtype in FLOATS]
    integers = [name for name in numeric if feeds[name].dtype.kind in "iu"]

    def generate(name: str, low: float, high: float) -> HostArray:
        return np.asarray(generator.uniform(low, high, feeds[name].shape)).astype(feeds[name].dtype)

    if flags := [name for name in feeds if feeds[name].dtype == BOOL]:
        yield feeds | {name: np.ones_like(feeds[name]) for name in flags}
    for names in [floats, floats + integers] if integers else [floats]:
        for low, high in _VALUE_RANGES:
            yield feeds | {name: generate(name, low, high) for name in names}
        for ordered in [names, names[::-1]] if len(names) > 1 else []:  # for log(x - y)
            yield feeds | {name: generate(name, 3**index, 1.2 * 3**index) for index, name in enumerate(ordered[:16])}
    if square := [name for name in floats if feeds[name].ndim > 1 and len({*feeds[name].shape[-2:]}) == 1]:
        yield feeds | {name: _make_positive_definite(feeds[name]) for name in square}


def find_quantized_types(graph: Graph) -> dict[Node, TensorType]:
    """Return the type to which each operand of a QUANTIZE is quantized."""
    return {x.inputs[0]: x.type for x in graph if isinstance(x.op, Quantize)}


def fill_quantized_ranges(graph: Graph, feeds: Feeds, generator: np.random.Generator) -> Feeds:
    """Return `feeds` with random values over the whole range of each float input that `graph` quantizes.

    Values in [-1, 1] can span only a step or two, and the outputs would then be mostly rounding noise.
    """
    feeds, quantized_types = dict(feeds), find_quantized_types(graph)
    for name, node in graph.inputs.items():
        if node.dtype in FLOATS and (quantized_type := quantized_types.get(node)):
            limits = np.iinfo(quantized_type.dtype)
            stored = np.asarray(generator.integers(limits.min, limits.max, feeds[name].shape), quantized_type.dtype)
            feeds[name] = np.asarray(dequantize_array(np, stored, quantized_type), node.dtype)
    return feeds


def shuffle_elements(feeds: Feeds, generator: np.random.Generator) -> Feeds:
    return {
        name: generator.permutation(x.ravel()).reshape(x.shape) if x.size >= _MIN_SHUFFLED_ELEMENTS else x
        for name, x in feeds.items()
    }


def _make_positive_definite(matrices: HostArray) -> HostArray:
    """Return symmetric, diagonally dominant matrices, given elements in [-1, 1]."""
    size = matrices.shape[-1]
    return np.asarray((matrices + matrices.swapaxes(-1, -2)) / (4 * size or 1) + np.eye(size), matrices.dtype)


def _choose_shape(node: Node, config: _InputConfig, channel_counts: Mapping[Dim, int]) -> list[int]:
    # With many unknown dimensions, each is shorter. The first is the batch.
    dims = [channel_counts.get(dim, dim) for dim in node.shape]
    unknown_count = sum(isinstance(dim, SymbolicDim) for dim in dims[1:])
    length = min(config.length, max(2, int(_MAX_DYNAMIC_ELEMENTS ** (1 / max(unknown_count, 1)))))
    shape = [length if isinstance(dim, SymbolicDim) else dim for dim in dims] if node.type.ranked else [2]
    if dims and isinstance(dims[0], SymbolicDim):
        shape[0] = 1 if math.prod(shape[1:]) > _SINGLE_SAMPLE_ELEMENTS else config.batch
    return shape


def _generate_array(node: Node, shape: list[int], config: _InputConfig, generator: np.random.Generator) -> HostArray:
    assert isinstance(node.op, Input)
    if node.op.default is not None and are_compatible(node.op.default.shape, node.shape):
        return node.op.default
    if node.dtype == STRING:
        return np.array([b"a", b"1", b""], object)[generator.integers(0, 3 if shape else 2, [*shape, 1])].reshape(shape)
    if node.dtype == BOOL:  # a scalar is a mode flag, such as is_training, which is false at inference
        return np.asarray(generator.integers(0, 2 if shape else 1, shape), BOOL)
    if node.dtype.kind in "iu" and (node.type.quant or (node.dtype.itemsize == 1 and len(shape) > 2)):
        limits = np.iinfo(node.dtype)
        return np.asarray(generator.integers(limits.min, limits.max, shape, node.dtype, endpoint=True))
    if node.dtype.kind in "iu":
        return np.asarray(generator.integers(*config.integers, shape, endpoint=True), node.dtype)
    # A scalar may be a rate or a probability.
    values = np.asarray(generator.uniform(config.min_float if shape else 0.5, 1, shape))
    return (values + 1j * values[..., ::-1] if node.dtype.kind == "c" and shape else values).astype(node.dtype)


def load_recorded(recorded: Any) -> Feeds:
    """Return the arrays of the `recorded` option, an .npz path or a mapping, by input and output name."""
    if isinstance(recorded, Mapping):
        return {name: np.asarray(array) for name, array in recorded.items()}
    try:
        with np.load(os.fspath(recorded), allow_pickle=False) as arrays:
            return dict(arrays)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise DiagnosticError(f"{recorded} is not a readable .npz of plain arrays: {error}") from error


def extract_recorded_feeds(graph: Graph, arrays: Feeds) -> Feeds:
    feeds = {}
    for name, node in graph.inputs.items():
        array = arrays[name].astype(object) if arrays[name].dtype.kind == "S" else arrays[name]
        array = narrow_int64_array(array, node.dtype)
        if array.dtype != node.dtype or (node.type.ranked and not are_compatible(array.shape, node.shape)):
            raise DiagnosticError(
                f"the array {name!r} is {array.dtype}{list(array.shape)}, but that input is {node.type}"
            )
        feeds[name] = array
    return feeds
