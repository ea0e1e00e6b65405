"""The GraphDef writer, whose output is run in TensorFlow, and the Graphviz writer."""

import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
import tensorflow as tf

import batchconv
from tests.oracle import assert_matches, floats, integers
from tests.readers.tflite.model_builder import TFLiteModelBuilder, generate_floats, run_model, write_conv_dense_model

IMAGE, MATRIX = floats(2, 7, 8, 4), floats(4, 6)
VOLUME, INDICES = floats(1, 4, 5, 5, 2), integers(3, 1, high=4)


def run_nested_control_flow(x, count):
    def run_iteration(i, accumulated, y):
        y = tf.cond(tf.equal(i % 2, 0), lambda: tf.tanh(y) + 1, lambda: tf.ones_like(y) * 3)
        return i + 1, tf.concat([accumulated, y[:1]], 0), y

    shapes = tf.TensorShape([]), tf.TensorShape([None, 6]), x.shape
    _, accumulated, y = tf.while_loop(lambda i, *_: i < count, run_iteration, (0, x, x), shapes)
    return accumulated, tf.shape(accumulated), tf.scan(lambda total, row: total * 0.5 + row, y)


CASES = {
    "control flow": (run_nested_control_flow, MATRIX, np.array(3, np.int32)),
    "convolutions": (
        lambda x: [
            tf.nn.relu6(tf.nn.conv2d(x, floats(3, 2, 4, 5), (2, 1), "SAME") * floats(5) + 1),
            tf.nn.conv2d(x, floats(2, 2, 2, 6), 1, "VALID", dilations=2),
            tf.nn.depthwise_conv2d(x, floats(2, 3, 4, 2), [1, 1, 1, 1], "SAME", dilations=(2, 2)),
            tf.nn.conv2d_transpose(x, floats(3, 3, 5, 4), [2, 14, 16, 5], 2),
        ],
        IMAGE,
    ),
    "volumes": (
        lambda x: [
            tf.nn.conv3d(x, floats(2, 2, 2, 2, 3), [1, 1, 2, 1, 1], "SAME"),
            tf.nn.conv3d_transpose(x, floats(2, 2, 2, 3, 2), [1, 8, 10, 10, 3], 2),
        ],
        VOLUME,
    ),
    "images": (
        lambda x: [
            tf.nn.max_pool(x, (2, 3), (2, 1), "SAME"),
            tf.nn.avg_pool(x, 2, 2, "VALID"),
            tf.image.resize(x, (5, 9)),
            tf.image.resize(x, (5, 9), "nearest"),
            tf.nn.depth_to_space(x, 2),
            tf.space_to_batch(x, [2, 2], [[1, 0], [0, 0]]),
            tf.nn.lrn(x, 1, 2.0, 0.5, 0.75),
            tf.tensordot(x, MATRIX, 1) + 1,
        ],
        IMAGE,
    ),
    "activations": (
        lambda x: [
            *(tf.nn.gelu(x), tf.nn.gelu(x, True), tf.nn.leaky_relu(x), tf.nn.elu(x), tf.sigmoid(x), tf.nn.softmax(x)),
            *(tf.clip_by_value(x, 0, 1), tf.clip_by_value(x + x, -1, 1), x * tf.nn.relu6(x + 3) / 6, tf.math.erf(x)),
            *(tf.nn.relu(x) - floats(6) * tf.nn.relu(-x), tf.math.l2_normalize(x, -1), tf.nn.log_softmax(x)),
            tf.quantization.fake_quant_with_min_max_args(x, -1, 2),
        ],
        MATRIX,
    ),
    "arithmetic": (
        lambda x, i: [
            *(x // 0.3, x % 0.7, tf.abs(x) ** 1.5, tf.atan2(x, x + 1), i // 3, tf.cast(i, tf.float32) / 2),
            tf.where((x > 0) & ~(x > 1), x, -x),
            x @ tf.transpose(x),
            *(tf.reduce_mean(x, 1), tf.reduce_max(x, 0, True), tf.reduce_any(x > 1, 1), tf.argmin(x, 1, tf.int32)),
            *(tf.cumsum(x, 1, True), *tf.math.top_k(x, 2), tf.math.unsorted_segment_sum(x[:3], i[:, 0], 4)),
        ],
        MATRIX,
        INDICES,
    ),
    "movement": (
        lambda x, i: [
            *(*tf.split(x, 2, 1), *tf.split(x, [1, 3]), *tf.unstack(x), tf.stack([x, -x], 1), tf.concat([x, -x], 0)),
            *(x[1, ::-2], tf.tile(x, [1, 2]), tf.reverse(x, [0]), tf.gather(x, i, axis=1), tf.gather_nd(x, i)),
            *(tf.pad(x, [[1, 0], [0, 2]], constant_values=3), tf.pad(x, [[1, 1], [0, 2]], "SYMMETRIC")),
            *(tf.one_hot(i, 4), tf.scatter_nd(i, x[:3], [5, 6]), tf.where(x > 0), *tf.unique(i[:, 0])),
            *(tf.broadcast_to(x, [2, 4, 6]), tf.fill(i[:2, 0], 2.0), tf.range(i[0, 0]), tf.constant([b"a", b""])),
        ],
        MATRIX,
        INDICES,
    ),
}


def run_tensorflow(path, feeds, outputs):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(path.read_bytes()), name="")
        return session.run([f"{name}:0" for name in outputs], {f"{name}:0": x for name, x in feeds.items()})


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_tensorflow_runs_the_graphdef(check, case):
    function, *arrays = case
    source, names, compute = check.export(function, arrays)
    batchconv.convert(source, output := check.directory / "out.pb", output_format="graphdef", **names)
    actual = run_tensorflow(output, dict(zip(names["inputs"], arrays)), names["outputs"])
    for pair in zip(actual, compute(*arrays), strict=True):
        assert_matches(*pair)


def test_graphdef_keeps_unknown_dimensions(check):
    source, names, compute = check.export(lambda x: tf.reshape(x, [tf.shape(x)[0], -1]), [IMAGE], [[None, None, 8, 4]])
    batchconv.convert(source, output := check.directory / "out.pb", output_format="graphdef", **names)
    assert_matches(run_tensorflow(output, {"x0": IMAGE[:1, :3]}, ["y0"])[0], compute(IMAGE[:1, :3])[0])


def test_graphdef_from_a_tflite_file_is_optimized(tmp_path):
    source, image = write_conv_dense_model(tmp_path / "m.tflite"), generate_floats(1, 6, 6, 3)
    batchconv.convert(source, output := tmp_path / "out.pb", output_format="graphdef")
    assert_matches(run_tensorflow(output, {"image": image}, ["logits"])[0], run_model(source, image)[0])
    assert "Mul" not in {node.op for node in tf.compat.v1.GraphDef.FromString(output.read_bytes()).node}


def test_graphdef_rejects_unsupported_nodes(tmp_path):
    s = TFLiteModelBuilder()
    y = s.add_operator("Mystery", [s.add_input([2])], s.add_tensor([2], name="odd"), custom=b"")
    source = s.save(
        tmp_path / "m.tflite", s.add_operator("QUANTIZE", [y], s.add_tensor([2], "int8", (1, 0), name="coarse"))
    )
    with pytest.raises(batchconv.ConversionError, match=r"(?s)'odd': batchconv cannot write Mystery.*'coarse'"):
        batchconv.convert(source, tmp_path / "out.pb", output_format="graphdef")
    with pytest.raises(batchconv.ConversionError, match="cannot hold a quantized model"):
        batchconv.convert(source, tmp_path / "out.pb", output_format="graphdef", quantize="dynamic")
    assert not (tmp_path / "out.pb").exists()


QUOTED = r'"(?:[^"\\]|\\.)*"'


def test_graphviz_output(tmp_path):
    batchconv.convert(
        write_conv_dense_model(tmp_path / "m.tflite"), output := tmp_path / "out.dot", output_format="graphviz"
    )
    text = output.read_text()
    labels = dict(re.findall(r'^(n\d+) \[.*label="(\w+)', text, re.MULTILINE))
    edges = [(labels[a], labels[b]) for a, b in re.findall(r"^(n\d+) -> (n\d+)", text, re.MULTILINE)]
    assert (edges[0], edges[-1]) == (("image", "CONV_2D"), ("FULLY_CONNECTED", "logits"))
    assert "float32[16, 144]" in text and "activation=RELU" in text


def test_graphviz_escapes_names(tmp_path):
    s, name = TFLiteModelBuilder(), 'x\\"]; evil [URL="e"] &lt; \\N\n<b>'
    source = s.save(
        tmp_path / "m.tflite", s.add_operator("SIN", [s.add_input([2], name=name)], s.add_tensor([2], name=name + "\\"))
    )
    batchconv.convert(source, output := tmp_path / "out.dot", output_format="graphviz")
    assert "evil" not in re.sub(QUOTED, "", output.read_text())
    assert r"x\\\"]; evil [URL=\"e\"] &amp;lt; \\N\\n<b>" in output.read_text()


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_dot_renders_names_verbatim(tmp_path):
    s, name = TFLiteModelBuilder(), 'x\\"]; evil [URL="e"] &lt; \\N <b>é\\'
    parts = [s.add_input([2], name=name)]
    parts += [part for n in range(400) for part in (s.add_constant(floats(2, seed=n)), parts[0])]
    source = s.save(tmp_path / "m.tflite", s.add_operator("CONCATENATION", parts, s.add_tensor([1602])))
    batchconv.convert(source, tmp_path / "model.dot", output_format="graphviz")
    subprocess.run(["dot", "-Tsvg", "model.dot", "-o", "model.svg"], cwd=tmp_path, check=True)
    assert name in ElementTree.parse(tmp_path / "model.svg").getroot().itertext()


def test_graph_dump_after_each_pass(tmp_path):
    source, directory = write_conv_dense_model(tmp_path / "m.tflite"), tmp_path / "passes"
    batchconv.convert(source, tmp_path / "out.tflite", dump_graphviz=directory, quantize="float16")
    dumps = {path.stem: path.read_text() for path in sorted(directory.iterdir())}
    assert list(dumps) == ["0_Read", "1_Fuse", "2_Lower", "3_Quantize"]
    assert ['"RELU' in text for text in dumps.values()] == [True, False, False, False]
    assert ["DEQUANTIZE" in text for text in dumps.values()] == [False, False, False, True]
