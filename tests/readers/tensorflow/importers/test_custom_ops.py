import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers
from google.protobuf import text_format
from tensorflow.python.framework import op_def_registry

import batchconv
from batchconv.readers.tensorflow.foreign_outputs import TENSORFLOW_OPS
from tests.oracle import assert_matches, floats, run_litert


def read_custom_operators(path):
    """Return the name, options and result types of each custom operator in the file at `path`."""
    flatbuffer_model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    graph = flatbuffer_model.subgraphs[0]
    return [
        (code.decode(), flexbuffers.GetRoot(bytes(op.customOptions)), [graph.tensors[i].type for i in op.outputs])
        for op in graph.operators
        if (code := flatbuffer_model.operatorCodes[op.opcodeIndex].customCode)
    ]


def convert_model(check, model, *arrays, form="graphdef", **options):
    source, names, _ = check.export(model, arrays, form=form)
    batchconv.convert(source, source.with_suffix(".tflite"), **names, **options)
    return read_custom_operators(source.with_suffix(".tflite"))


def write_graph_def(directory, shapes, node, constants=()):
    """Write a GraphDef of placeholders x0, x1, ..., `constants`, and the text-format `node`, named "op"."""
    with tf.Graph().as_default() as graph:
        names = [tf.compat.v1.placeholder(tf.float32, shape, f"x{i}").op.name for i, shape in enumerate(shapes)]
        names += [tf.constant(value).op.name for value in constants]
    definition = graph.as_graph_def()
    text_format.Parse(node, definition.node.add(name="op", input=names))
    (path := directory / "model.pb").write_bytes(definition.SerializeToString())
    return path


def test_output_table_matches_tensorflow_op_definitions():
    for op, described in TENSORFLOW_OPS.items():
        definition = op_def_registry.get(op)
        defaults = {a.name: tf.as_dtype(a.default_value.type).name for a in definition.attr if a.default_value.type}
        expected = []
        for result in definition.output_arg:
            kind = result.type_attr or result.type_list_attr or tf.as_dtype(result.type).name
            kind += f"={defaults[kind]}" if kind in defaults else f"*{result.number_attr}" if result.number_attr else ""
            expected.append([result.name, kind.replace("float32", "float")])
        assert [text.split(":")[:2] for text in described.split()] == expected, op


def test_rejects_flex_op_by_default(check):
    with pytest.raises(batchconv.ConversionError, match=r"MatrixSquareRoot.*--allow-flex-ops"):
        convert_model(check, tf.linalg.sqrtm, floats(3, 3))


def test_flex(check):
    def run_model(x):
        return tf.matmul(tf.linalg.qr(x, full_matrices=True).r, x)

    ((name, options, types),) = convert_model(check, run_model, floats(3, 3), allow_flex_ops=True)
    node = tf.compat.v1.NodeDef.FromString(bytes(options.AsVector[1].AsStringBytes))
    assert (name, options.AsVector[0].AsString, node.op) == ("FlexQr", "Qr", "Qr")
    assert (node.attr["full_matrices"].b, node.attr["T"].type) == (True, tf.float32.as_datatype_enum)
    assert types == [schema.TensorType.FLOAT32] * 2


def test_function_output_resolves_to_named_flex_result(check):
    source, _, _ = check.export(lambda x: tf.linalg.lu(x).p, [floats(3, 3)], form="saved_model")
    result = batchconv.convert(source, output := source.with_suffix(".tflite"), allow_flex_ops=True)
    graph = schema.ModelT.InitFromPackedBuf(output.read_bytes()).subgraphs[0]
    assert graph.tensors[graph.outputs[0]].type == schema.TensorType.INT32
    assert result.verification.status != "verified"


def test_a_saved_model_declares_the_ops_that_the_table_lacks(check):
    def run_model(x):
        return tf.raw_ops.Eig(input=x, Tout=tf.complex64).v

    ((name, options, types),) = convert_model(check, run_model, floats(3, 3), form="saved_model", allow_custom_ops=True)
    assert (name, types) == ("Eig", [schema.TensorType.COMPLEX64] * 2)
    assert options.Value["Tout"] == schema.TensorType.COMPLEX64


def test_beam_search(check):
    def run_model(logits):
        paths, scores = tf.nn.ctc_beam_search_decoder(logits, [5, 4], beam_width=7, top_paths=2)
        return paths[1].values, scores

    with pytest.raises(batchconv.ConversionError, match=r"CTCBeamSearchDecoder.*--allow-custom-ops"):
        convert_model(check, run_model, floats(5, 2, 4))
    ((name, options, types),) = convert_model(check, run_model, floats(5, 2, 4), allow_custom_ops=True)
    assert (name, options.Value) == (
        "CTC_BEAM_SEARCH_DECODER",
        {"beam_width": 7, "top_paths": 2, "merge_repeated": False},
    )
    assert types == [schema.TensorType.INT32] * 6 + [schema.TensorType.FLOAT32]


CUSTOM_NODE = """op: "Mine"
attr { key: "gain" value { f: 1.5 } }
attr { key: "label" value { s: "caf\\303\\251" } }
attr { key: "raw" value { s: "\\377" } }
attr { key: "sizes" value { list { i: [2, 3] } } }"""


def test_a_custom_op_gets_its_declared_types_and_its_attributes(tmp_path):
    declared = 'attr { key: "_output_types" value { list { type: [DT_UINT8, DT_FLOAT] } } }'
    source = write_graph_def(tmp_path, [(2, 3)], CUSTOM_NODE + declared)
    batchconv.convert(source, output := tmp_path / "out.tflite", outputs=["op", "op:1"], allow_custom_ops=True)
    ((name, options, types),) = read_custom_operators(output)
    assert (name, types) == ("Mine", [schema.TensorType.UINT8, schema.TensorType.FLOAT32])
    assert options.Value == {"gain": 1.5, "label": "café", "raw": b"\xff", "sizes": [2, 3]}


def test_rejects_custom_op_without_declared_types(tmp_path):
    with pytest.raises(batchconv.ConversionError, match="_output_types"):
        batchconv.convert(
            write_graph_def(tmp_path, [(2, 3)], CUSTOM_NODE), tmp_path / "out.tflite", allow_custom_ops=True
        )


def format_detection_attributes(regular, classes_per_box=1, threshold=0.6):
    integers = {"max_detections": 8, "max_classes_per_detection": classes_per_box, "num_classes": 3}
    reals = {
        "nms_score_threshold": threshold,
        "nms_iou_threshold": 0.4,
        "y_scale": 10,
        "x_scale": 9,
        "h_scale": 5,
        "w_scale": 4,
    }
    values = {k: f"i: {v}" for k, v in integers.items()} | {k: f"f: {v}" for k, v in reals.items()}
    values["use_regular_nms"] = f"b: {str(regular).lower()}"
    return " ".join(f'attr {{ key: "{key}" value {{ {value} }} }}' for key, value in values.items())


DETECTOR_INPUTS = {"x0": floats(1, 30, 4), "x1": floats(1, 30, 4, low=0, high=1)}
ANCHORS = floats(30, 4, low=0.2, high=0.8)


def compute_expected_detections():
    (encodings, scores), anchors = DETECTOR_INPUTS.values(), ANCHORS
    offsets = encodings[0] / np.float32([10, 9, 5, 4])
    centres, halves = offsets[:, :2] * anchors[:, 2:] + anchors[:, :2], np.exp(offsets[:, 2:]) * anchors[:, 2:] / 2
    boxes = np.concatenate([centres - halves, centres + halves], 1)[None, :, None]
    detections = tf.image.combined_non_max_suppression(boxes, scores[..., 1:], 8, 8, 0.4, 0.6, clip_boxes=False)
    return (
        detections.nmsed_boxes,
        detections.nmsed_classes,
        detections.nmsed_scores,
        tf.cast(detections.valid_detections, tf.float32),
    )


@pytest.mark.parametrize(
    ("regular", "classes_per_box", "threshold"), [(True, 1, 0.6), (False, 1, 0.6), (False, 2, 0.97), (True, 2, 0.6)]
)
def test_detection_post_process(tmp_path, regular, classes_per_box, threshold):
    node = 'op: "TFLite_Detection_PostProcess" ' + format_detection_attributes(regular, classes_per_box, threshold)
    source, names = (
        write_graph_def(tmp_path, [(1, 30, 4)] * 2, node, [ANCHORS]),
        ["op", "op:1", "op:2", "op:3"],
    )
    result = batchconv.convert(source, output := tmp_path / "out.tflite", outputs=names)
    assert result.verification.status == "verified"
    if regular and classes_per_box == 1:
        actual = run_litert(output, DETECTOR_INPUTS)
        for name, expected in zip(names, compute_expected_detections()):
            assert_matches(actual[name], expected)


def test_function_that_implements_post_process(check):
    @tf.function(experimental_implements='name: "TFLite_Detection_PostProcess" ' + format_detection_attributes(True))
    def post_process_stub(encodings, scores, anchors):
        return [tf.constant(0.0) for _ in range(4)]

    source, _, _ = check.export(
        lambda *xs: post_process_stub(*xs, tf.constant(ANCHORS)), list(DETECTOR_INPUTS.values()), form="saved_model"
    )
    batchconv.convert(source, output := source.with_suffix(".tflite"))
    actual = run_litert(output, DETECTOR_INPUTS)
    for index, expected in enumerate(compute_expected_detections()):
        assert_matches(actual[f"y{index}"], expected)
