"""Within 2 GB, an invalid file produces a diagnostic that names it and the cause, and the existing output is
unchanged.
"""

import re
import shutil
import zipfile
from pathlib import Path

import cramjam
import h5py
import pytest

import batchconv
from batchconv import pipeline
from batchconv.readers.tensorflow import bundle
from tests.graphs import call, constant, function, node, placeholder, raw_constant, write
from tests.readers import fuzzing, memory_limit

ZOO = Path(__file__).parents[2] / "examples" / "zoo"
SHARD = "variables/variables.data-00000-of-00001"
INDEX = "variables/variables.index"


@pytest.fixture
def assert_rejected(tmp_path):
    def check(source, reason, *flags, **limits):
        output = tmp_path / "out" / "m.tflite"
        if not output.exists():
            output.parent.mkdir()
            output.write_bytes(b"earlier")
        before = {path: path.read_bytes() for path in output.parent.iterdir()}
        status, message = memory_limit.run_cli("convert", source, "-o", output, *flags, **limits)
        assert status in (1, 2) and re.search(reason, message, re.DOTALL), message
        assert {path: path.read_bytes() for path in output.parent.iterdir()} == before

    return check


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "the file is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"\x89PNG\r\n\x1a\n" + bytes(100), "not a GraphDef"),
        (b"<!DOCTYPE html><title>404</title>", "not a GraphDef"),
        ((ZOO / "image_classifier.pb").read_bytes()[:-700], "truncated"),
        (b'node { name: "x" op: ', "not a valid text GraphDef"),
        (b'node {\n name: "x"\n atr { key: "T" } }', r"no field 'atr' \(line 3\). Did you mean 'attr'"),
        (b'node { name: "\xe9" }', "Save it as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_non_model_files_are_rejected(assert_rejected, tmp_path, content, reason):
    (tmp_path / "bad.pb").write_bytes(content)
    assert_rejected(tmp_path / "bad.pb", f"bad.pb.*{reason}")


def test_missing_paths(assert_rejected, tmp_path):
    assert_rejected(tmp_path / "nothing.pb", "nothing.pb.*does not exist")
    assert_rejected(tmp_path, "no saved_model.pb")


def invert_bit(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 4
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda model: (model / SHARD).unlink(), "data-00000-of-00001 is missing"),
        (lambda model: (model / SHARD).write_bytes((model / SHARD).read_bytes()[:999]), "00001 is truncated"),
        (lambda model: invert_bit(model / SHARD, 500), "checksum does not match"),
        (lambda model: (model / INDEX).unlink(), "variables.index, is missing"),
        (lambda model: invert_bit(model / INDEX, 50), "variables.index, is truncated or damaged"),
    ],
)
def test_damaged_variables(assert_rejected, tmp_path, damage, reason):
    damage(model := shutil.copytree(ZOO / "text_classifier", tmp_path / "model"))
    assert_rejected(model, reason)


def test_an_index_in_snappy_blocks(assert_rejected, tmp_path):
    model = shutil.copytree(ZOO / "text_classifier", tmp_path / "model")
    pairs = list(bundle.read_table((model / INDEX).read_bytes()).items())
    packed = bytes(cramjam.snappy.compress_raw(fuzzing.encode_block(pairs)))
    (model / INDEX).write_bytes(fuzzing.encode_table(packed + b"\1"))
    batchconv.convert(model, tmp_path / "a.tflite", verify=False)
    batchconv.convert(ZOO / "text_classifier", tmp_path / "b.tflite", verify=False)
    assert (tmp_path / "a.tflite").read_bytes() == (tmp_path / "b.tflite").read_bytes()
    for damaged in (packed[:-9], b"\xff\xff\xff\xff\x0f" + packed):
        (model / INDEX).write_bytes(fuzzing.encode_table(damaged + b"\1"))
        assert_rejected(model, "variables.index, is truncated or damaged")


def build_nested_calls(depth, width):
    """Return a chain of `depth` functions, each of which calls the previous one `width` times."""
    operands = ["a", *(f"c{index}:output:0" for index in range(width - 1))]
    levels = [
        function(f"f{level + 1}", *(call(f"c{index}", f"f{level}", x) for index, x in enumerate(operands)))
        for level in range(depth)
    ]
    return [call("y", f"f{depth}", "x"), function("f0", node("s", "Sin", "a")), *levels]


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ([node("a", "AddV2", "x", "b"), node("b", "Abs", "a"), node("y", "Abs", "b")], "depends on itself"),
        ([node("y", "AddV2", "x", "gone")], "AddV2 'y': there is no node 'gone'"),
        ([node("a", "Abs", "x"), node("y", "Abs", "a:3")], "'y'.*output 3"),
        ([node("y", "Abs", "x", "x")], "Abs 'y': the op cannot take 2 operands"),
        ([node("w", "VariableV2"), node("y", "Mul", "x", "w")], "'w': the graph was never frozen"),
        ([node("y", "Abs", "x"), node("y", "Neg", "x")], "two nodes have this name"),
        (
            [raw_constant("c", [3], bytes(8)), node("y", "Mul", "x", "c")],
            "Const 'c'.*needs 12 bytes, and its buffer holds 8",
        ),
        ([raw_constant("c", [-2], bytes(8)), node("y", "Mul", "x", "c")], "Const 'c'.*negative dimension"),
        ([raw_constant("c", [2**62, 4], bytes(8)), node("y", "Mul", "x", "c")], "Const 'c'.*overflows"),
        ([placeholder("z", 0, 2**30, 2**30, 2**30), node("y", "Abs", "z")], "Abs 'y'.*overflows"),
        ([placeholder("z", 0, 2**30, 2**30, 2**30), node("y", "Identity", "z")], "'z'.*overflows"),
        ([placeholder("z", -5), node("y", "Abs", "z")], "input 'z': -5 is not a dimension"),
        ([placeholder("z", 2**40), node("y", "Abs", "z")], "input 'z': 1099511627776 is not a dimension"),
        (
            [raw_constant("c", [2**20, 2**20], float_val=[1]), node("y", "Mul", "x", "c")],
            "Const 'c'.*without storing it",
        ),
        (
            [
                *(raw_constant(f"c{n}", [2**26, 2], float_val=[n]) for n in range(3)),
                node("y", "AddN", "c0", "c1", "c2"),
            ],
            "Const 'c2'.*the limit for all such constants is 1 GiB",
        ),
        (
            [placeholder("dims", 2**30, dtype="int32"), node("y", "Reshape", "x", "dims")],
            "Reshape 'y'.*more than 4,194",
        ),
        ([constant("n", [10**9], "int32"), node("y", "RFFT", "x", "n")], "RFFT 'y'.*the limit of 4,194,304"),
        ([call("y", "f", "x"), function("f", call("again", "f", "a"))], "'again': the function 'f' calls itself"),
        (build_nested_calls(2000, 1), "PartitionedCall '.*nested more than 100 deep"),
        (build_nested_calls(20, 2), "PartitionedCall 'y'.*expanded, the graph has more than"),
    ],
)
def test_malformed_graphs_are_rejected(assert_rejected, tmp_path, nodes, reason):
    assert_rejected(write(tmp_path / "m.pb", placeholder("x", 2), *nodes), reason)


def test_a_zip_bomb(assert_rejected, tmp_path):
    with zipfile.ZipFile(tmp_path / "m.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in {
            "config.json": b"{}",
            "metadata.json": b"{}",
            "model.weights.h5": bytes(65 << 20),
        }.items():
            archive.writestr(name, content)
    assert_rejected(tmp_path / "m.keras", "m.keras.*model.weights.h5 would expand")


def test_an_external_link(assert_rejected, tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file["model_weights"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "weights")
    assert_rejected(tmp_path / "m.h5", "m.h5.*'model_weights' is an external HDF5 link")


@pytest.mark.parametrize("name", ["../words.txt", "link.txt", "{}/words.txt"])
def test_asset_outside_the_model_directory_is_rejected(assert_rejected, tmp_path, name):
    (tmp_path / "words.txt").write_text("7\n")
    (tmp_path / "model").mkdir()
    (tmp_path / "model/link.txt").symlink_to(tmp_path / "words.txt")
    nodes = [
        node("table", "HashTableV2", key_dtype={"type": 9}, value_dtype={"type": 9}),
        node("path", "Const", value={"tensor": {"dtype": 7, "string_val": [name.format(tmp_path).encode()]}}),
        node("fill", "InitializeTableFromTextFileV2", "table", "path", key_index={"i": -1}, value_index={"i": -2}),
        node("y", "LookupTableFindV2", "table", "x", "none"),
    ]
    source = write(tmp_path / "model/m.pb", placeholder("x", 2, dtype="int64"), constant("none", 0, "int64"), *nodes)
    assert_rejected(source, "'fill'.*outside the model's directory", "--outputs", "y")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--outputs", "rsult"], "'rsult'.*Did you mean 'result'"),
        (["--inputs", "Image"], "'Image'.*Did you mean 'image'"),
        (["--input-shape", "image=1,4"], "'image'.*contradicts"),
    ],
)
def test_options_that_mismatch_the_model_are_rejected(assert_rejected, tmp_path, flags, reason):
    assert_rejected(
        write(tmp_path / "m.pb", placeholder("image", -1, 3), node("result", "Abs", "image")), reason, *flags
    )


def test_file_size_limit_is_reported(assert_rejected):
    assert_rejected(ZOO / "image_classifier.pb", "m.tflite.*too large", fsize=2000)


def test_a_read_only_output(assert_rejected, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/m.tflite").touch(0o444)
    assert_rejected(ZOO / "image_classifier.pb", "m.tflite.*read-only")


def test_source_modified_during_conversion_is_rejected(tmp_path, monkeypatch):
    source, check_each_array = Path(shutil.copy(ZOO / "image_classifier.pb", tmp_path)), pipeline.check_each_array

    def export_again(*arguments):
        Path(shutil.copy(source, tmp_path / "new.pb")).replace(source)
        return check_each_array(*arguments)

    monkeypatch.setattr(pipeline, "check_each_array", export_again)
    with pytest.raises(batchconv.ConversionError, match="changed while it was being converted"):
        batchconv.convert(source, tmp_path / "m.tflite")
    assert not (tmp_path / "m.tflite").exists()


def test_outputs_that_cannot_be_written(tmp_path):
    source = Path(shutil.copy(ZOO / "image_classifier.pb", tmp_path))
    (tmp_path / "link.tflite").symlink_to(source)
    for output, reason in [
        (source, "overwrite the source"),
        (tmp_path / "link.tflite", "overwrite the source"),
        (tmp_path, "must be a regular file"),
        (source / "m.tflite", "m.tflite"),
    ]:
        status, message = memory_limit.run_cli("convert", source, "-o", output)
        assert status == 1 and reason in message
    assert source.read_bytes() == (ZOO / "image_classifier.pb").read_bytes()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: ("\n# température: a note\n\n" + text.replace("  ", "\t")).encode(),
    ],
)
def test_text_graph_encodings_and_line_endings(tmp_path, save):
    (tmp_path / "saved.pbtxt").write_bytes(save((ZOO / "thermometer.pbtxt").read_text()))
    batchconv.convert(tmp_path / "saved.pbtxt", tmp_path / "a.tflite", verify=False)
    batchconv.convert(ZOO / "thermometer.pbtxt", tmp_path / "b.tflite", verify=False)
    assert (tmp_path / "a.tflite").read_bytes() == (tmp_path / "b.tflite").read_bytes()
