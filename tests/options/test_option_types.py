"""Option values and output names are validated before any work."""

import dataclasses
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

import batchconv
from batchconv.cli import main
from batchconv.options import Options
from batchconv.writers.atomic_write import write_atomically

MODEL = Path(__file__).parents[2] / "examples" / "zoo" / "image_classifier.pb"
TYPED_FIELDS = [field.name for field in dataclasses.fields(Options) if field.name not in ("calibration", "recorded")]


@pytest.mark.parametrize("name", TYPED_FIELDS)
def test_every_option_rejects_an_unrelated_type(name):
    with pytest.raises(batchconv.ConversionError, match=f"{name} must be .*; got object"):
        Options(**{name: object()})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"per_channel": "false"}, "per_channel must be True or False; got str 'false'"),
        ({"verify": None}, "verify must be True or False"),
        ({"allow_custom_ops": 2}, "got int 2"),
        ({"block_size": True}, "block_size must be an integer"),
        ({"block_size": 64.0}, "block_size must be an integer"),
        ({"accuracy_floor": "30"}, "accuracy_floor must be a number"),
        ({"keep_float": "dense"}, "keep_float must be a list"),
        ({"outputs": ["y", 1]}, r"outputs\[1\] must be a string"),
        ({"input_shapes": {"x": "1,2"}}, r"input_shapes\['x'\] must be a list"),
        ({"input_shapes": {"x": [1, 2.5]}}, r"input_shapes\['x'\]\[1\] must be an integer or None"),
        ({"constants": {0: 1}}, "each key of constants must be a string"),
        ({"target_runtime": 2.10}, 'quotes, such as "2.10"'),
        ({"quantize": True}, "quantize must be a string"),
        ({"match": 3}, "match must be a string or a path"),
    ],
)
def test_a_wrong_type_is_rejected(tmp_path, options, message):
    with pytest.raises(batchconv.ConversionError, match=message):
        batchconv.convert(MODEL, tmp_path / "model.tflite", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("per_channel", np.False_, False),
        ("verify", 0, False),
        ("block_size", np.int64(64), 64),
        ("accuracy_floor", np.float32(30), 30.0),
        ("default_range", np.array([0, 6]), [0.0, 6.0]),
        ("tags", {"serve", "gpu"}, ["gpu", "serve"]),
        ("inputs", {"b": 0, "a": 0}.keys(), ["b", "a"]),
        ("input_shapes", {"x": (np.int32(1), None), "y": None}, {"x": (1, None), "y": None}),
        ("match", Path("old.tflite"), Path("old.tflite")),
    ],
)
def test_an_equivalent_type_is_converted(name, value, expected):
    assert repr(getattr(Options(**{name: value}), name)) == repr(expected)


@pytest.mark.parametrize(
    ("name", "output_format", "message"),
    [
        ("model.cc", "graphviz", "Use the suffix .dot"),
        ("model.H", "tflite", ".cc for C source and its header"),
        ("model.onnx", "tflite", "Use the suffix .tflite"),
        ("model.dot", "tflite", "--output-format graphviz"),
        ("model.tflite", "graphdef", "--output-format tflite"),
        ("model.pbtxt", "graphdef", "Use the suffix .pb"),
        ("model.svg", "graphviz", "Use the suffix .dot"),
    ],
)
def test_a_suffix_of_another_format_is_rejected(tmp_path, capsys, name, output_format, message):
    assert main(["convert", str(MODEL), "-o", str(tmp_path / name), "--output-format", output_format]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["model", "model.bin", "model.TFLITE", "model.pb.tflite", "model_v1.2"])
def test_a_neutral_suffix_is_accepted(tmp_path, name):
    batchconv.convert(MODEL, tmp_path / name, verify=False)
    assert (tmp_path / name).read_bytes()[4:8] == b"TFL3"


def test_the_match_file_is_replaced_only_with_overwrite(tmp_path):
    deployed = tmp_path / "deployed.tflite"
    batchconv.convert(MODEL, deployed, verify=False, quantize="float16")
    original = Path(shutil.copy(deployed, tmp_path / "original")).read_bytes()
    (tmp_path / "link.tflite").symlink_to(deployed)
    for match in (deployed, tmp_path / "link.tflite"):
        with pytest.raises(batchconv.ConversionError, match="--overwrite"):
            batchconv.convert(MODEL, deployed, verify=False, match=match)
    assert deployed.read_bytes() == original
    batchconv.convert(MODEL, deployed, verify=False, match=deployed, overwrite=True)
    assert deployed.read_bytes() != original


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_an_output_keeps_the_mode_of_the_replaced_file(tmp_path, mode):
    (output := tmp_path / "model.tflite").touch()
    output.chmod(mode)
    batchconv.convert(MODEL, output, verify=False)
    assert stat.S_IMODE(output.stat().st_mode) == mode
    with write_atomically(output) as temporary_path:
        assert stat.S_IMODE(temporary_path.stat().st_mode) == 0o600
