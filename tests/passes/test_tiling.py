"""`max_arena`: tiled files fit, and compute the same bits in TFLite Micro."""

import re

import pytest

import batchconv
from tests.micro_models import Network, run_in_arena

LAYERS = {
    "same": lambda n, x: n.add_convolution(x, 3, 32, 32),
    "valid": lambda n, x: n.add_convolution(x, 3, 32, 32, padding="VALID"),
    "even_window": lambda n, x: n.add_convolution(x, 4, 32, 32, stride=3),
    "window_below_stride": lambda n, x: n.add_convolution(x, 1, 32, 128, stride=2),
    "dilated": lambda n, x: n.add_convolution(x, 3, 32, 32, dilation=2),
    "depthwise": lambda n, x: n.add_convolution(x, 5, 32, 1, "DepthwiseConv2dNative", stride=2),
    "max_pool": lambda n, x: n.add_pool(x, "MaxPool", 3, stride=2),
    "average_pool": lambda n, x: n.add_pool(x, "AvgPool", 3),
    "residual": lambda n, x: n.add_node("AddV2", x, n.add_convolution(x, 3, 32, 32)),
    "pad": lambda n, x: n.add_node("Pad", x, n.add_constant([[0, 0], [24, 3], [1, 0], [0, 0]], "int32")),
    "concatenation": lambda n, x: n.add_node("ConcatV2", x, n.add_node("Tanh", x), n.add_constant(3, "int32")),
}
OUTPUT_CHANNELS = {"window_below_stride": 128, "concatenation": 64}


def create_network(layer, shape=(1, 45, 32, 2)):
    """Return a network whose large activations are all between its input and its output."""
    network = Network(*shape)
    x = LAYERS[layer](network, network.add_node("Relu", network.add_convolution("x", 3, 2, 32)))
    network.add_convolution(x, 1, OUTPUT_CHANNELS.get(layer, 32), 2)
    return network


def find_smallest_arena(source, output, **options):
    with pytest.raises(batchconv.ConversionError, match="max_arena=1 is too small") as error:
        batchconv.convert(source, output, target="micro", max_arena=1, **options)
    assert not output.exists()
    return int(re.search(r"--max-arena (\d+)", str(error.value))[1])


def check_tiling(network, directory, **options):
    source, output = network.write_graph(directory), directory / "tiled.tflite"
    plain = batchconv.convert(source, directory / "plain.tflite", target="micro", verify=False, **options)
    size = find_smallest_arena(source, output, **options)
    tiled = batchconv.convert(source, output, target="micro", max_arena=size, verify=False, **options)
    assert tiled.target.arena_bytes == size < plain.target.arena_bytes
    assert tiled.target.activation_bytes < 0.6 * plain.target.activation_bytes
    assert run_in_arena(output, size).tobytes() == run_in_arena(plain.output, plain.target.arena_bytes).tobytes()


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("layer", LAYERS)
def test_tiled_outputs_are_identical(tmp_path, layer, is_quantized):
    network = create_network(layer)
    check_tiling(network, tmp_path, **network.create_int8_options() if is_quantized else {})


@pytest.mark.parametrize("shape", [(1, 1, 600, 2), (2, 20, 15, 2)])
def test_one_row_and_batches_are_tiled(tmp_path, shape):
    check_tiling(create_network("residual", shape), tmp_path)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_tiled_file_is_verified_and_reports_its_arithmetic(tmp_path, is_quantized):
    network = create_network("residual")
    options = network.create_int8_options() if is_quantized else {}
    source = network.write_graph(tmp_path)
    plain = batchconv.convert(source, tmp_path / "plain.tflite", target="micro", verify=False, **options)
    size = plain.target.arena_bytes // 2
    for path, path_options in ((source, options), (plain.output, {})):
        result = batchconv.convert(path, tmp_path / "out.tflite", target="micro", max_arena=size, **path_options)
        assert result.verification.status == "verified"
        assert result.target.arena_bytes <= size
        assert 0 < result.target.extra_arithmetic < 1


def test_model_that_fits_is_not_tiled(tmp_path):
    source = create_network("same").write_graph(tmp_path)
    for name, size in (("a", None), ("b", 1 << 20)):
        batchconv.convert(source, tmp_path / name, target="micro", max_arena=size, verify=False)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"target": x}, f"max_arena=9 conflicts with target='{x}'") for x in ("cpu", "gpu", "ethos-u")),
        ({"target": "micro", "max_arena": 0}, "max_arena must be positive; got 0"),
        ({"target": "micro", "output_format": "graphviz"}, "max_arena does not apply to graphviz"),
    ],
)
def test_inapplicable_max_arena_is_rejected(tmp_path, options, message):
    with pytest.raises(batchconv.ConversionError, match=message):
        batchconv.convert(create_network("same").write_graph(tmp_path), tmp_path / "out", **{"max_arena": 9} | options)
