"""`batchconv compare` on pairs of small files."""

import json

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import Builder

import batchconv
from batchconv.cli import main
from batchconv.comparison import deployment
from batchconv.verify.target_process import RuntimeUnavailableError, TargetFailure, TargetRun
from tests import graphs

GENERATOR = np.random.default_rng(0)
WEIGHTS = GENERATOR.normal(size=(32, 64)).astype(np.float32)
SAMPLES = GENERATOR.uniform(-1, 1, (64, 1, 32)).astype(np.float32)
INT8 = {"quantize": "int8", "calibration": {"x": SAMPLES}}
INT8_INTERFACE = INT8 | {"input_type": "int8", "output_type": "int8"}


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def convert(tmp_path):
    def convert_dense_layer(name, weights=WEIGHTS, input_name="x", batch_size=1, tail=(), **options):
        nodes = [graphs.placeholder(input_name, batch_size, 32), graphs.constant("w", weights)]
        source = graphs.write(tmp_path / "model.pb", *nodes, graphs.node("y", "MatMul", input_name, "w"), *tail)
        batchconv.convert(source, tmp_path / f"{name}.tflite", verify=False, **options)

    return convert_dense_layer


@pytest.fixture
def compare(capsys):
    def run_command(*flags):
        """Return the outcome, and the details of the changes that are not accepted by kind."""
        status = main(["compare", "old.tflite", "new.tflite", "--json", *flags])
        report, details = json.loads(capsys.readouterr().out), {}
        assert status == (0 if report["outcome"] == "safe" else 3)
        for change in report["changes"]:
            if not change["accepted"]:
                details[change["kind"]] = details.get(change["kind"], "") + change["detail"]
        return report["outcome"], details

    return run_command


def rewrite_file(source, destination, edit):
    with open(f"{source}.tflite", "rb") as file:
        model = schema.ModelT.InitFromPackedBuf(file.read(), 0)
    edit(model)
    builder = Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    with open(f"{destination}.tflite", "wb") as file:
        file.write(builder.Output())


def get_input_tensor(model):
    return model.subgraphs[0].tensors[model.subgraphs[0].inputs[0]]


def record_outputs():
    np.savez("io.npz", x=SAMPLES[0], y=SAMPLES[0] @ WEIGHTS)
    return "--recorded", "io.npz"


@pytest.mark.parametrize("options", [{}, INT8, INT8_INTERFACE])
def test_faithful_reconversion_passes(convert, compare, options):
    convert("old", **options)
    batchconv.convert("old.tflite", "new.tflite")
    assert compare() == compare(*record_outputs()) == ("safe", {})


def test_requantization_passes(convert, compare):
    convert("old", **INT8)
    convert("new", quantize="int8", calibration={"x": SAMPLES * 0.98})
    np.save("samples.npy", SAMPLES)
    assert compare() == compare("--calibration", "samples.npy") == ("safe", {})
    assert compare("--min-snr", "60")[0] == "retrained"


@pytest.mark.parametrize("options", [{}, INT8])
def test_negated_weights_fail_until_accepted(convert, compare, options):
    convert("old", **options)
    convert("new", -WEIGHTS, **options)
    outcome, details = compare()
    assert (outcome, list(details)) == ("retrained", ["outputs"])
    assert "output 'y' differs" in details["outputs"]
    assert compare("--accept", "size")[0] == "retrained"
    assert compare("--accept", "outputs") == ("safe", {})


def test_output_offset_does_not_mask_negated_weights(convert, compare):
    tail = [graphs.constant("offset", 100), graphs.node("z", "AddV2", "y", "offset")]
    convert("old", tail=tail, quantize="dynamic")
    convert("new", -WEIGHTS, tail=tail, quantize="dynamic")
    assert compare()[0] == "retrained"


def test_accuracy_drop_is_regression_even_if_outputs_are_accepted(convert, compare):
    convert("old", **INT8)
    convert("new", WEIGHTS * 0.37, **INT8)
    outcome, details = compare(*record_outputs(), "--accept", "outputs")
    assert (outcome, list(details)) == ("regression", ["accuracy"])
    old_db, _, new_db, _ = details["accuracy"].split()[-4:]
    assert (float(old_db), float(new_db)) == (pytest.approx(41, abs=3), pytest.approx(4, abs=0.2))


def test_accuracy_gain_is_no_regression(convert, compare):
    convert("old", WEIGHTS * 0.37)
    convert("new")
    assert compare(*record_outputs(), "--accept", "outputs") == ("safe", {})


def test_doubled_input_scale_breaks_interface(convert, compare):
    convert("old", **INT8_INTERFACE, input_stats={"x": (0, 128)})
    convert("new", **INT8_INTERFACE, input_stats={"x": (0, 64)})
    outcome, details = compare()
    assert (outcome, list(details)) == ("interface_break", ["quantization"])
    assert "input 'x' changed from (scale 0.0078125, zero point 0) to (scale 0.015625," in details["quantization"]
    assert compare("--accept", "quantization") == ("safe", {})


def test_calibration_data_may_hold_real_or_stored_values(convert, compare):
    convert("old", **INT8_INTERFACE)
    convert("new", **INT8_INTERFACE)
    for samples in (SAMPLES, (SAMPLES * 127).astype(np.int8)):
        np.save("samples.npy", samples)
        assert compare("--calibration", "samples.npy") == ("safe", {})


def test_renamed_input_breaks_interface_and_outputs_are_still_compared(convert, compare):
    convert("old")
    convert("new", input_name="features")
    outcome, details = compare()
    assert (outcome, list(details)) == ("interface_break", ["names"])
    assert "input 'x' was renamed to 'features'" in details["names"]
    convert("new", -WEIGHTS, input_name="features")
    assert compare("--accept", "names")[0] == "retrained"


def test_renamed_tensor_breaks_interface(convert, compare):
    convert("old")
    rewrite_file("old", "new", lambda model: setattr(get_input_tensor(model), "name", b"renamed"))
    outcome, details = compare()
    assert (outcome, list(details)) == ("interface_break", ["names"])
    assert "the tensor name of input 'x'" in details["names"]


def test_signature_may_be_added_but_not_removed(convert, compare):
    convert("new")
    rewrite_file("new", "old", lambda model: setattr(model, "signatureDefs", []))
    assert compare() == ("safe", {})
    convert("old")
    rewrite_file("old", "new", lambda model: setattr(model, "signatureDefs", []))
    assert compare() == ("interface_break", {"signatures": "the signatures changed from ['serving_default'] to []"})


def test_output_order_breaks_interface(convert, compare):
    tail = [graphs.node("z", "Tanh", "y")]
    convert("old", tail=tail, outputs=["y", "z"])
    convert("new", tail=tail, outputs=["z", "y"])
    assert list(compare()[1]) == ["order"]


def test_dtype_shape_runtime_and_size_changes_are_named(convert, compare):
    convert("old", **INT8_INTERFACE)
    convert("new", batch_size=2)
    assert compare()[1].keys() >= {"dtype", "shape", "quantization", "size"}
    convert("old")
    convert("new", **INT8)
    assert list(compare()[1]) == ["runtime"]


def test_lost_or_changed_metadata_breaks_interface(convert, compare, tmp_path):
    for name in ("old", "new"):
        (tmp_path / "labels.txt").write_text("\n".join(f"{name}{index}" for index in range(64)))
        convert(name, labels="labels.txt")
    assert "the associated file 'labels.txt' has different contents" in compare()[1]["metadata"]
    convert("new")
    outcome, details = compare()
    assert (outcome, list(details)) == ("interface_break", ["metadata"])
    assert "'TFLITE_METADATA' was removed" in details["metadata"]
    assert "'labels.txt' was removed" in details["metadata"]


def replace_with_custom_operator(model):
    code = model.operatorCodes[0]
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
    code.customCode = b"Unknown"


def test_comparing_nothing_never_passes(convert, compare):
    convert("old")
    rewrite_file("old", "new", replace_with_custom_operator)
    assert "execution" in compare()[1]
    assert compare("--accept", "execution,unverified")[0] == "unverified"
    rewrite_file("old", "old", replace_with_custom_operator)
    assert "the old file does not run" in compare()[1]["unverified"]
    assert compare("--accept", "unverified")[0] == "unverified"


@pytest.mark.parametrize("factor", [1e-12, np.nan])
def test_uninformative_outputs_never_pass(convert, compare, factor):
    convert("old", WEIGHTS * factor)
    convert("new", -WEIGHTS * factor)
    assert compare()[0] == "unverified"


@pytest.mark.parametrize(
    ("new_run", "expected_kinds"),
    [
        (TargetRun("", 0, 1), []),
        (TargetRun("", 2, 1), ["delegation"]),
        (TargetRun("", 1, 2), ["delegation"]),
        (TargetFailure("no kernel"), ["delegation"]),
        (RuntimeUnavailableError("not installed"), ["unverified"]),
    ],
)
def test_delegation(convert, compare, monkeypatch, new_run, expected_kinds):
    def run_on_target(target, path, npu):
        if path.stem == "new" and isinstance(new_run, Exception):
            raise new_run
        return new_run if path.stem == "new" else TargetRun("", 1, 1)

    monkeypatch.setattr(deployment, "run_on_target", run_on_target)
    convert("old")
    convert("new")
    assert list(compare("--target", "gpu")[1]) == expected_kinds


def test_text_output_names_the_accept_flag(convert, capsys):
    convert("old")
    convert("new", -WEIGHTS, input_name="features")
    assert main(["compare", "old.tflite", "new.tflite"]) == 3
    assert "pass --accept names,outputs." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["missing.tflite"], 1, "missing.tflite"),
        (["model.pb"], 1, "not a TFLite file"),
        (["old.tflite", "--accept", "output"], 2, "Did you mean 'outputs'?"),
        (["old.tflite", "--max-size-growth", "nan"], 2, "finite"),
        (["old.tflite", "--normalize", "0,1"], 2, "calibration=None"),
        (["old.tflite", "--recorded", "io.npz"], 2, "the array 'y' has shape [3]"),
    ],
)
def test_invalid_arguments(convert, capsys, arguments, status, message):
    convert("old")
    np.savez("io.npz", x=SAMPLES[0], y=np.zeros(3, np.float32))
    assert main(["compare", "old.tflite", *arguments]) == status
    assert message in capsys.readouterr().err
