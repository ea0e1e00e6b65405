"""The manual's commands and samples run as written, on small models under the names that it uses."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import batchconv
from batchconv import pipeline
from batchconv.builder import Builder
from batchconv.cli import main
from batchconv.lite import flags
from batchconv.ops import elementwise
from batchconv.passes import lowering_rules
from batchconv.passes.rewriter import rewrite_rule
from batchconv.readers.tensorflow.registry import IMPORTERS, OUTPUT_NAMES
from batchconv.targets import LITERT
from tests.batch.support import write_files
from tests.oracle import floats
from tests.quantize.quantized import Source, create_samples
from tests.saved_models import add_post_process, build_detector, trace_graph

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
TEXT = "\n".join(PAGES.values())
DEVELOPER_PAGES = {"architecture.md", "passes.md"}
v1 = tf.compat.v1


def find_code_blocks(language, text=TEXT):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def find_commands():
    """Return the commands in code blocks, and inline ones that name an output. The batch tests cover Ray."""
    matches = re.findall(r"^batchconv ((?:convert|run|inspect|toco|tflite_convert) .*)", TEXT.replace("\\\n", ""), re.M)
    matches += re.findall(r"`batchconv (\w+ (?:[^`]* -o [^`]*|MODEL))`", TEXT)
    return [command for command in dict.fromkeys(matches) if "--ray" not in command]


def freeze(path, build):
    path.write_bytes(trace_graph(build).as_graph_def().SerializeToString())


def build_dense_layer():
    tf.identity(tf.matmul(v1.placeholder(tf.float32, [1, 8], "x"), floats(8, 4)), "y")


def build_rnn_step():
    x, h = v1.placeholder(tf.float32, [1, 128], "x"), v1.placeholder(tf.float32, [None, 128], "h")
    tf.negative(tf.tanh(x + h, "next_h"), "y")


def save_checkpoint(prefix):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [1, 4], "x") * v1.Variable(floats(4))
        keep, training = v1.placeholder(tf.float32, [], "keep_prob"), v1.placeholder(tf.bool, [], "is_training")
        tf.nn.softmax(tf.cond(training, lambda: x * 2, lambda: tf.nn.dropout(x, 1 - keep)), name="probabilities")
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(prefix))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("manual")
    for name in ("examples", "jobs"):
        shutil.copytree(ROOT / name, directory / name)
    zoo = directory / "examples/zoo"
    for name in ("model.pb", "MODEL", "ZOO/a.pb", "exports/a.pb"):
        (directory / name).parent.mkdir(exist_ok=True)
        freeze(directory / name, build_dense_layer)
    freeze(directory / "step.pb", build_rnn_step)
    save_checkpoint(directory / "model")
    np.savez(directory / "samples.npz", x=floats(8, 8))
    shutil.copytree(zoo / "text_classifier", directory / "saved_model")
    shutil.copy(zoo / "forecaster.keras", directory / "model.keras")
    image = tf_keras.Input((None, None, 3), name="input_1")
    pooled = tf_keras.layers.GlobalAveragePooling2D(name="avg_pool")(image)
    tf_keras.Model(image, tf_keras.layers.Dense(2)(pooled)).save(directory / "model.h5")
    (directory / "tflite_graph.pb").write_bytes(add_post_process(trace_graph(build_detector, 300)).SerializeToString())
    batchconv.convert(directory / "model.pb", directory / "old.tflite", verify=False)
    uint8 = {
        "quantize": "uint8",
        "calibration": directory / "samples.npz",
        "input_type": "uint8",
        "output_type": "uint8",
    }
    batchconv.convert(directory / "model.pb", directory / "uint8.tflite", verify=False, **uint8)
    return directory


@pytest.fixture
def checkout(files, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "checkout"))


@pytest.mark.parametrize("command", find_commands())
def test_commands(checkout, command):
    if re.search(r"old\.tflite .*--quantize int8$", command):
        shutil.copy("uint8.tflite", "old.tflite")
    assert main(shlex.split(command, comments=True)) == 0


@pytest.mark.parametrize(
    "page", sorted({name for name in PAGES if find_code_blocks("python", PAGES[name])} - DEVELOPER_PAGES)
)
def test_programs(checkout, page):
    names, before = {}, set(Path().rglob("*"))
    exec("\n".join(find_code_blocks("python", PAGES[page])), names)
    assert "model" in names or set(Path().rglob("*.tflite")) - before


def test_adding_an_op_and_a_pass(check, monkeypatch):
    assert "LeakyRelu" in IMPORTERS  # which loads it
    for table in (IMPORTERS, OUTPUT_NAMES):
        monkeypatch.delitem(table.loaded, "LeakyRelu")
    names = {"__name__": __name__}
    exec("\n".join(find_code_blocks("python", PAGES["architecture.md"])), names)
    rules = (*pipeline.CANONICALIZE.rules, names["merge_leaky_relus"])
    monkeypatch.setattr(pipeline, "CANONICALIZE", pipeline.CANONICALIZE._replace(rules=rules))
    names["test_leaky_relu"](check)
    names["test_merging_leaky_relus"](check)

    monkeypatch.setitem(LITERT.kernels, "LEAKY_RELU", names["ROWS"]["LEAKY_RELU"])
    lowerings = (*lowering_rules.LOWERING_RULES, (None, names["decompose_leaky_relu"]))
    monkeypatch.setattr(lowering_rules, "LOWERING_RULES", lowerings)
    source = Source(check, lambda x: tf.nn.leaky_relu(x, 0.1), x := floats(2, 30))
    for target, has_kernel in ((LITERT, True), (names["MINIMAL"], False)):
        monkeypatch.setattr("batchconv.builder.context.resolve_target", lambda options, target=target: target)
        quantized = source.quantize("int8", calibration=create_samples(x.shape), integers_only=True)
        assert ("LEAKY_RELU" in quantized.result.operators) == has_kernel
        assert min(quantized.measure_snr_db(x)) > 25


def test_writing_a_rule(check, monkeypatch):
    (code,) = find_code_blocks("python", PAGES["passes.md"])
    names = vars(elementwise) | {"rewrite_rule": rewrite_rule, "Builder": Builder}
    exec(code, names)
    rule = names["identify_squared_difference"]
    monkeypatch.setattr(pipeline, "FUSE", pipeline.FUSE._replace(rules=(rule,)))
    result = check(lambda x, y: tf.square(x - y), floats(3), floats(3, seed=1))
    assert any(rule.apply.__name__ in step.did for step in result.passes)


def test_manifests(checkout, capsys):
    models = ["exports/detector.pb", "exports/tokenizer/saved_model.pb", "keras/a.h5", "keras/scratch/b.h5"]
    write_files(Path(), dict.fromkeys(models, "x") | {"zoo.yaml": find_code_blocks("yaml", PAGES["fleet.md"])[0]})
    assert main(["run", "zoo.yaml", "-o", "out", "--dry-run"]) == 0
    outputs = re.findall(r"-> (\S+)\.tflite", capsys.readouterr().out)
    assert outputs == ["a", "legacy/a", "detector.float", "detector.int8", "tokenizer"]
    assert main(re.search("# +batchconv (.*)", Path("jobs/example.yaml").read_text())[1].split()) == 0


def test_declaring_a_custom_op(checkout):
    (node,) = re.findall(r"```\w*\n(node .*?)```", PAGES["custom-ops.md"], re.DOTALL)
    image = trace_graph(lambda: v1.placeholder(tf.float32, [1, 8], "image")).as_graph_def()
    Path("warp.pbtxt").write_text(f"{image}{node}")
    result = batchconv.convert("warp.pbtxt", "warp.tflite", allow_custom_ops=True)
    assert result.signatures["serving_default"].outputs[0].shape == [1, 64]


def test_every_old_flag_is_in_the_manual():
    flag_names = [*flags.SUPPORTED_FLAGS, *flags.UNSUPPORTED_SWITCHES, *flags.UNSUPPORTED_VALUE_FLAGS]
    flag_names += [alias for flag in flags.SUPPORTED_FLAGS.values() for alias in flag.aliases.split()]
    assert set(flag_names) <= set(re.findall(r"`--([\w-]+)", PAGES["migrating.md"]))


def test_links_resolve():
    for name, text in PAGES.items():
        page = ROOT / ("" if name == "README.md" else "docs") / name
        for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / file if file else page
            assert target.exists(), f"{name} links to {file}"
            if heading:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", line).replace(" ", "-") for line in headings]
                assert heading in anchors, f"{name} links to {file}#{heading}"
