"""The target report, and verification on TFLite Micro, Vela and the GPU accelerator."""

import importlib.metadata
import json
from dataclasses import replace

import numpy as np
import pytest

import batchconv
from batchconv.cli import main
from batchconv.targets import LITERT, gpu, micro
from batchconv.verify import target_process
from tests.graphs import constant, node, placeholder, write
from tests.target_runtimes import convert_on_target, run_on_target

WEIGHTS = np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)
SAMPLES = {"x": np.random.default_rng(1).uniform(-1, 1, (32, 8)).astype(np.float32)}


def write_chain(directory, *ops):
    """Write a dense layer that is followed by the unary `ops`, each an (op, attributes) pair or an op."""
    nodes = [placeholder("x", -1, 8), constant("w", WEIGHTS), node("n0", "MatMul", "x", "w")]
    for index, op in enumerate(ops, 1):
        name, attributes = (op, {}) if isinstance(op, str) else op
        nodes.append(node(f"n{index}", name, f"n{index - 1}", **attributes))
    write(directory / "model.pb", *nodes)
    return directory / "model.pb"


def list_cpu_operators(report):
    return [(operator.operator, operator.node) for operator in report.cpu_operators]


@pytest.mark.parametrize("target", ["gpu", "micro"])
def test_outputs_are_compared_on_the_runtime(tmp_path, target):
    result = convert_on_target(write_chain(tmp_path, "Tanh"), tmp_path / "out.tflite", target)
    assert result.target.error < 1e-3
    assert result.target.cpu_operators == []
    assert result.target.interface_changes == ["input 'x' has batch size 1 instead of the unknown one in float32[?, 8]"]
    run = run_on_target(target, result.output, {"x": SAMPLES["x"][:1]})
    np.testing.assert_allclose(run.outputs[0]["n1"], np.tanh(SAMPLES["x"][:1] @ WEIGHTS), atol=1e-3)
    assert result.target.measured_arena_bytes == run.arena_bytes
    assert target == "gpu" or result.target.arena_bytes >= run.arena_bytes


def test_vela_names_the_cpu_operators(tmp_path):
    options = {"quantize": "int8", "calibration": SAMPLES, "accuracy_guard": False}
    source = write_chain(tmp_path, "Tanh", "Sin", "Sigmoid")
    report = convert_on_target(source, tmp_path / "out.tflite", "ethos-u", **options).target
    assert report.runtime.startswith("Vela")
    assert ("SIN", "n2") in list_cpu_operators(report)
    assert "FULLY_CONNECTED" not in dict(list_cpu_operators(report))
    assert report.partition_count == run_on_target("ethos-u", tmp_path / "out.tflite").partition_count > 0
    assert report.cpu_operator_count == len(report.cpu_operators)


@pytest.mark.parametrize(("accelerator", "falls_back"), [("ethos-u55-128", True), (None, False)])
def test_vela_compiles_for_the_selected_accelerator(tmp_path, accelerator, falls_back):
    nodes = placeholder("x", 1, 200), constant("axis", 1, "int32"), node("y", "ArgMax", "x", "axis")
    options = {"quantize": "int8", "calibration": {"x": np.tile(SAMPLES["x"], 25)}, "accuracy_guard": False}
    source = write(tmp_path / "model.pb", *nodes)  # Ethos-U55's ARG_MAX takes at most 127 classes
    report = convert_on_target(source, tmp_path / "out.tflite", "ethos-u", accelerator=accelerator, **options).target
    assert ("ARG_MAX" in dict(list_cpu_operators(report))) == falls_back


def test_only_the_largest_gpu_partition_is_delegated(tmp_path, monkeypatch):
    target = replace(gpu.GPU, get_fallback_reason=lambda x: "no kernel" if x.op.name == "SIN" else None)
    monkeypatch.setattr(gpu, "GPU", target)
    source = write_chain(tmp_path, "Tanh", "Sin", "Sigmoid")
    predicted = batchconv.convert(source, tmp_path / "out.tflite", target="gpu", verify=False).target
    assert list_cpu_operators(predicted) == [("SIN", "n2"), ("LOGISTIC", "n3")]
    assert (predicted.runtime, predicted.partition_count) == (None, 1)
    # The accelerator does have SIN, and corrects the prediction.
    assert convert_on_target(source, tmp_path / "out.tflite", "gpu").target.cpu_operators == []


def test_file_that_is_wrong_on_the_gpu_is_not_published(tmp_path, monkeypatch):
    source = write_chain(tmp_path, "Tanh", ("LeakyRelu", {"alpha": {"f": 2.0}}))
    convert_on_target(source, tmp_path / "right.tflite", "gpu")
    monkeypatch.setattr(gpu, "GPU", replace(LITERT, workarounds=frozenset(), supports_dynamic_shapes=False))
    with pytest.raises(batchconv.ConversionError, match=r"output 'n2'.*on LiteRT GPU accelerator .* differs"):
        batchconv.convert(source, tmp_path / "wrong.tflite", target="gpu")
    assert not (tmp_path / "wrong.tflite").exists()


def test_file_that_micro_rejects_is_not_published(tmp_path, monkeypatch):
    convert_on_target(write_chain(tmp_path, "Tanh"), tmp_path / "right.tflite", "micro")
    monkeypatch.setattr(micro, "MICRO", LITERT)
    with pytest.raises(batchconv.ConversionError, match=r"target='micro' rejects .*SIGN.*--target cpu"):
        batchconv.convert(write_chain(tmp_path, "Sign"), tmp_path / "rejected.tflite", target="micro")
    assert not (tmp_path / "rejected.tflite").exists()


def test_missing_runtime_is_reported(tmp_path, monkeypatch):
    def raise_not_found(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", raise_not_found)
    result = batchconv.convert(write_chain(tmp_path, "Tanh"), tmp_path / "out.tflite", target="micro")
    assert (result.verification.status, result.target.runtime) == ("verified", None)
    assert "extra 'micro'" in result.target.note


def test_timeout_on_the_runtime_is_reported(tmp_path, monkeypatch):
    source = write_chain(tmp_path, "Tanh")
    convert_on_target(source, tmp_path / "out.tflite", "micro")
    deadline_type = target_process.Deadline
    monkeypatch.setattr(target_process, "Deadline", lambda _, error_type: deadline_type(0, error_type))
    report = batchconv.convert(source, tmp_path / "out.tflite", target="micro").target
    assert report.error is None and "were not compared" in report.note
    with pytest.raises(batchconv.ConversionError, match="require_verified"):
        batchconv.convert(source, tmp_path / "out.tflite", target="micro", require_verified=True)


@pytest.mark.parametrize("mode", ["float16", "dynamic", "int4"])
def test_conflicting_option_names_both_values(tmp_path, mode):
    with pytest.raises(batchconv.ConversionError, match=f"quantize='{mode}' conflicts with target='micro'"):
        batchconv.convert(write_chain(tmp_path), tmp_path / "out.tflite", target="micro", quantize=mode)


def test_commands_show_the_report(tmp_path, capsys):
    source, output = str(write_chain(tmp_path, "Tanh")), str(tmp_path / "cpu.tflite")
    assert batchconv.convert(source, output).target is None
    main(["inspect", output, "--target", "gpu"])
    main(["convert", source, "-o", str(tmp_path / "gpu.tflite"), "--target", "gpu", "--no-verify"])
    text = capsys.readouterr().out
    assert text.count("target gpu: 2 of 2 operators on the GPU, 1 partition, predicted") == 2
    assert text.count("input 'x' has batch size 1") == 2


def test_manifest_key_and_json_report(tmp_path):
    write_chain(tmp_path, "Tanh")
    (tmp_path / "zoo.yaml").write_text(
        "version: 1\nmodels:\n  - {name: a, source: model.pb, target: gpu, verify: false}\n"
    )
    assert main(["run", str(tmp_path / "zoo.yaml"), "-o", str(tmp_path / "out"), "--no-ray"]) == 0
    (entry,) = json.loads((tmp_path / "out/report.json").read_text())["models"]
    assert (entry["target"]["name"], entry["target"]["partition_count"]) == ("gpu", 1)
