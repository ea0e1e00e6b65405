"""Verification of random, non-finite, 64-bit, looping and multi-signature models, and `require_verified`."""

import json

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import interpreter as litert
from ai_edge_litert import schema_py_generated as schema

import batchconv
from batchconv.cli import main
from batchconv.verify import litert_process, litert_worker
from batchconv.verify.limits import TransientLimitError, VerificationTimeoutError
from batchconv.verify.reference_comparison import ReferenceComparison
from tests.graphs import constant, node, placeholder, write
from tests.oracle import floats, integers
from tests.verify.faults import inject_fault, replace_operator


@pytest.fixture
def convert(check, tmp_path):
    def convert_function(function, *arrays, shapes=None, form="graphdef", **options):
        source, names, _ = check.export(function, arrays, shapes, form)
        return batchconv.convert(source, tmp_path / "m.tflite", **names, **options).verification

    return convert_function


def add_noise_in_loop(x):
    def run_iteration(index, noisy, exact):
        return index + 1, noisy + tf.random.normal([3, 4]), tf.sin(exact)

    return tf.while_loop(lambda index, *_: index < 3, run_iteration, (0, x, x))[1:]


RANDOM_MODELS = {
    "independent output": lambda x: (tf.sin(x), tf.random.uniform([3])),
    "before the draw": lambda x: tf.sin(x) + tf.random.normal([3, 4]),
    "after the draw": lambda x: tf.sin(x * tf.random.normal([3, 4])),
    "dropout": lambda x: tf.sin(tf.nn.dropout(x, 0.5)),
    "logits": lambda x: tf.random.categorical(tf.sin(x), 5),
    "random shape": lambda x: tf.sin(tf.boolean_mask(tf.reshape(x, [-1]), tf.random.uniform([12]) > 0.05)),
}


@pytest.mark.parametrize("name", RANDOM_MODELS)
@pytest.mark.parametrize("quantize", [None, "float16"])
def test_random_model_is_compared(convert, monkeypatch, name, quantize):
    assert convert(RANDOM_MODELS[name], floats(3, 4), quantize=quantize).status == "verified"
    inject_fault(monkeypatch, replace_operator("SIN", "COS"))
    with pytest.raises(batchconv.ConversionError, match=r"Sin.*verification failed"):
        convert(RANDOM_MODELS[name], floats(3, 4), quantize=quantize)


def test_draws_in_a_loop_exclude_only_their_dependents(convert, monkeypatch):
    verification = convert(add_noise_in_loop, floats(3, 4))
    assert verification.status == "loaded" and "'y0'" in verification.note and "'y1'" not in verification.note
    inject_fault(monkeypatch, replace_operator("SIN", "COS"))
    with pytest.raises(batchconv.ConversionError, match="verification failed"):
        convert(add_noise_in_loop, floats(3, 4))


@pytest.mark.parametrize("name", ["independent output", "after the draw"])
def test_random_tflite_source_is_compared(convert, tmp_path, monkeypatch, name):
    convert(RANDOM_MODELS[name], floats(3, 4))
    paths = tmp_path / "m.tflite", tmp_path / "copy.tflite"
    assert batchconv.convert(*paths).verification.status == "verified"
    inject_fault(monkeypatch, replace_operator("SIN", "COS"))
    with pytest.raises(batchconv.ConversionError, match="verification failed"):
        batchconv.convert(*paths)


@pytest.mark.parametrize("limit_error", [MemoryError, VerificationTimeoutError])
def test_untraceable_mismatch_fails(convert, monkeypatch, limit_error):
    def raise_limit_error(*_):
        raise limit_error

    monkeypatch.setattr(ReferenceComparison, "_run_comparators", raise_limit_error)
    inject_fault(monkeypatch, replace_operator("SIN", "COS"))
    with pytest.raises(batchconv.ConversionError, match="tracing the mismatch failed"):
        convert(lambda x: tf.floor(tf.sin(x) * 9), floats(3, 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: tf.math.log(x - 5),
        lambda x, y: (tf.math.log(x - 500), tf.sqrt(-x - 3)),
        lambda x, y: tf.reduce_sum(tf.sqrt(x)),
        lambda x, y: tf.reduce_sum(tf.math.log(x - y)),
        lambda x, y: (x + y, tf.fill(tf.shape(x), -np.inf)),
    ],
)
def test_other_input_ranges_give_finite_outputs(convert, function):
    assert convert(function, floats(9), floats(9), shapes=[[None], [None]]).status == "verified"


def test_output_without_finite_values_fails(convert, tmp_path):
    def compute_outputs(x):
        return tf.sin(x), tf.matmul(x[None], np.full((4, 2), np.nan, "f"))

    with pytest.raises(batchconv.ConversionError, match=r"output 'y1'.*no finite value"):
        convert(compute_outputs, floats(4))
    assert not (tmp_path / "m.tflite").exists()
    convert(compute_outputs, floats(4), verify=False)
    with pytest.raises(batchconv.ConversionError, match=r"output 'y1'.*no finite value"):
        batchconv.convert(tmp_path / "m.tflite", tmp_path / "copy.tflite")


def test_provably_nan_output_must_be_nan_in_the_file(convert, monkeypatch):
    def compute_outputs(x):
        return tf.sin(x) + tf.sqrt([-1.0, -2.0])

    assert convert(compute_outputs, floats(2)).status == "verified"

    def replace_nan_with_zero(written):
        for buffer in written.buffers:
            if buffer.data is not None and len(buffer.data) == 8:
                buffer.data[:] = 0

    inject_fault(monkeypatch, replace_nan_with_zero)
    with pytest.raises(batchconv.ConversionError, match="infinities or NaNs differ"):
        convert(compute_outputs, floats(2))


@pytest.mark.parametrize(("window", "stride", "channel_count"), [(5, 3, 3), (33, 4, 7), (400, 160, 1)])
def test_generated_input_is_larger_than_the_window(convert, window, stride, channel_count):
    def compute_outputs(x):
        return tf.nn.conv1d(x, floats(window, channel_count, 2), stride, "VALID")

    assert convert(compute_outputs, floats(1, 500, channel_count), shapes=[[None] * 3]).status == "verified"


def generate_tokens(first_tokens):
    """Greedy decoding, in which quantization noise changes some tokens."""
    embeddings, weights = floats(64, 64), floats(64, 64, seed=1)
    offsets = tf.range(64)  # keeps the sequences from merging

    def run_iteration(index, tokens):
        logits = tf.matmul(
            tf.sin(tf.gather(embeddings, (tokens + offsets) % 64) * tf.cast(index + 1, tf.float32)), weights
        )
        return index + 1, tf.argmax(logits, -1, tf.int32)

    return tf.while_loop(lambda index, _: index < 40, run_iteration, (0, first_tokens))[1]


def test_quantized_decoding_loop_is_compared_by_its_body(convert, monkeypatch):
    options = {"quantize": "dynamic"}
    verification = convert(generate_tokens, integers(64), **options)
    assert verification.status == "verified" and "step by step" in verification.note
    inject_fault(monkeypatch, replace_operator("SIN", "COS"))
    with pytest.raises(batchconv.ConversionError, match=r"Sin.*verification failed"):
        convert(generate_tokens, integers(64), **options)


def narrow_between_casts(model):
    """Make the tensor between two CAST operators int32 or float32."""
    graph = model.subgraphs[0]
    tensor = graph.tensors[graph.operators[0].outputs[0]]
    tensor.type = schema.TensorType.INT32 if tensor.type == schema.TensorType.INT64 else schema.TensorType.FLOAT32


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
def test_narrowed_data_movement_is_detected(convert, monkeypatch, dtype):
    def replace_with_casts(model):
        for code in model.operatorCodes:
            code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CAST
        for operator in model.subgraphs[0].operators:
            operator.inputs, operator.builtinOptions, operator.builtinOptionsType = operator.inputs[:1], None, 0
        narrow_between_casts(model)

    def compute_outputs(x):
        return tf.reshape(x, tf.shape(x))

    assert convert(compute_outputs, np.zeros(4, dtype)).status == "verified"
    inject_fault(monkeypatch, replace_with_casts)
    with pytest.raises(batchconv.ConversionError, match="verification failed"):
        convert(compute_outputs, np.zeros(4, dtype))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.gather(floats(10, 2), x + 0 * x),
        lambda x: tf.range(x[0] + 1),
        lambda x: tf.while_loop(lambda index: index < x[0], lambda index: (index + 1,), [np.int64(0)]),
        lambda x: tf.sin(tf.cast(x - 1, tf.float32) * 3),
        lambda x: tf.gather(floats(10, 2), x % 10),
    ],
)
def test_valid_int64_model_is_verified(convert, function):
    assert convert(function, integers(4, dtype=np.int64)).status == "verified"


def test_float32_rounding_of_float64_results_passes(convert):
    assert (
        convert(lambda x, y: (tf.cast(x, tf.float64) * 0.1, -y), floats(4), floats(4, dtype=np.float64)).status
        == "verified"
    )


@pytest.mark.parametrize("function", [lambda x, y: x - y, lambda x, y: tf.square(x + 1e4) - tf.square(y + 1e4)])
def test_float64_cancellation_needs_the_option(convert, function):
    arrays = [floats(4, dtype=np.float64)] * 2
    with pytest.raises(batchconv.ConversionError, match="--allow-float64-narrowing"):
        convert(function, *arrays)
    assert convert(function, *arrays, allow_float64_narrowing=True).status == "verified"


def test_stateless_signatures_share_an_interpreter(tmp_path, monkeypatch):
    module, spec = tf.Module(), tf.TensorSpec([2])
    module.counter = tf.Variable([0.0, 0.0])
    functions = {f"scale{i}": lambda x, i=i: x * (i + 2.0) for i in range(6)}
    functions |= {"add": lambda x: module.counter.assign_add(x), "read": lambda x: x + module.counter}
    signatures = {
        key: tf.function(lambda x, f=f: {"y": f(x)}).get_concrete_function(spec) for key, f in functions.items()
    }
    tf.saved_model.save(module, str(tmp_path / "model"), signatures)
    requests, send_request = [], litert_process.PendingRequest.__init__
    monkeypatch.setattr(
        litert_process.PendingRequest, "__init__", lambda *call: (requests.append(call[1]), send_request(*call))[1]
    )
    assert batchconv.convert(tmp_path / "model", tmp_path / "m.tflite").verification.status == "verified"
    assert requests.pop() is None

    loads, load_interpreter = [], litert.Interpreter
    monkeypatch.setattr(litert, "Interpreter", lambda **options: loads.append(options) or load_interpreter(**options))
    monkeypatch.setattr(litert_worker, "_interpreters", {})
    for request in requests:
        litert_worker._run_request(request._replace(path=str(tmp_path / "m.tflite")))
    assert (len(requests), len(loads)) == (8, 2)


@pytest.fixture
def unverifiable_source(tmp_path):
    nodes = placeholder("i", 3, dtype="int32"), constant("offset", 1000, "int32"), node("index", "Sub", "i", "offset")
    return write(tmp_path / "m.pb", *nodes, constant("table", [1, 2]), node("y", "Gather", "table", "index"))


def test_require_verified_keeps_the_previous_output(convert, unverifiable_source, tmp_path):
    assert convert(tf.sin, floats(2), require_verified=True).status == "verified"
    output = tmp_path / "m.tflite"
    previous = output.read_bytes()
    with pytest.raises(batchconv.ConversionError, match=r"require_verified.*'loaded'.*no valid input"):
        batchconv.convert(unverifiable_source, output, require_verified=True)
    assert main(["convert", str(unverifiable_source), "-o", str(output), "--require-verified"]) == 1
    assert output.read_bytes() == previous


@pytest.mark.parametrize("options", [{"verify": False}, {"output_format": "graphviz"}, {"output_format": "graphdef"}])
def test_require_verified_conflicts(unverifiable_source, tmp_path, options):
    with pytest.raises(batchconv.ConversionError, match=r"require_verified.*no output can be verified"):
        batchconv.convert(unverifiable_source, tmp_path / "output", require_verified=True, **options)


def test_require_verified_reports_a_timeout_as_transient(convert, monkeypatch):
    def raise_limit_error(*_):
        raise VerificationTimeoutError

    monkeypatch.setattr(ReferenceComparison, "_compute_expected", raise_limit_error)
    with pytest.raises(batchconv.ConversionError, match="more than 120 s") as raised:
        convert(tf.sin, floats(2), require_verified=True)
    assert isinstance(raised.value.__cause__, TransientLimitError)


def test_require_verified_ignores_a_cached_unverified_result(unverifiable_source, tmp_path):
    output_directory = tmp_path / "output"
    command = ["run", str(unverifiable_source), "-o", str(output_directory)]
    assert main(command) == 0
    assert main([*command, "--require-verified"]) == 1
    (model,) = json.loads((output_directory / "report.json").read_text())["models"]
    assert model["status"] == "failed" and "require_verified" in model["problems"][0]
