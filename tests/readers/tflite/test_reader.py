"""Conversion of a .tflite source. The oracle is LiteRT's execution of the source file."""

import zipfile
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import batchconv
from batchconv import interpreter as graph_interpreter
from batchconv import readers
from batchconv.builder import Context
from batchconv.options import Options
from batchconv.readers.tflite import subgraph
from gpu_kernels.pages import MappedFile
from tests.oracle import run_litert
from tests.readers.tflite.model_builder import (
    TFLiteModelBuilder,
    assert_round_trip,
    generate_floats,
    generate_uint8,
    parse_model,
    read_metadata,
    read_op_versions,
    run_model,
    write_conv_dense_model,
)


def read_graph(path):
    return readers.read(readers.identify(path), Options(), Context()).signatures["serving_default"]


def list_opaque_codes(path):
    return [node.op.builtin.code for node in read_graph(path).walk() if node.op.name == "OPAQUE"]


def convert_with_tensorflow(path, function, *specs, module=None, **settings):
    concrete = tf.function(function).get_concrete_function(*specs)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete], module or tf.Module())
    vars(converter).update(settings)
    path.write_bytes(converter.convert())
    return path


def test_optimizes_and_keeps_names(tmp_path):
    result, output = assert_round_trip(write_conv_dense_model(tmp_path / "m.tflite"), generate_floats(1, 6, 6, 3))
    assert result.operators["CONV_2D"] == result.operators["FULLY_CONNECTED"] == 1
    assert not result.operators.keys() & {"MUL", "RELU"}
    assert (result.verification.status, result.verification.reference) == ("verified", "source file")
    assert {b"image", b"features", b"matrix", b"logits"} <= {t.name for t in parse_model(output).subgraphs[0].tensors}


def test_weights_are_mapped(tmp_path):
    (matrix,) = [
        node for node in read_graph(write_conv_dense_model(tmp_path / "m.tflite")) if node.origin.name == "matrix"
    ]
    assert isinstance(matrix.constant_data.base, MappedFile)


def test_decodes_every_op_that_it_wrote(check):
    def function(x):
        y = tf.nn.conv2d(x, generate_floats(3, 2, 4, 4), 1, "SAME", dilations=(2, 1))
        y = tf.nn.depthwise_conv2d(tf.nn.relu6(y), generate_floats(2, 3, 4, 2), [1, 2, 2, 1], "VALID")
        y = tf.nn.max_pool(tf.nn.leaky_relu(y, 0.3), (1, 2), (2, 1), "SAME")
        y = tf.image.resize(y, (4, 6))
        first, second = tf.split(tf.nn.space_to_depth(y, 2), 2, -1)
        z = tf.stack([first, tf.nn.gelu(second)], 2)[:, 1:, 0, ::-1]
        z = tf.pad(tf.cumsum(z, 2, exclusive=True), [[0, 0], [0, 0], [1, 1], [0, 0]], "REFLECT")
        values, indices = tf.math.top_k(tf.nn.softmax(z), 2)
        return values, tf.cast(indices, tf.int64), tf.argmax(z, 3, tf.int32), tf.reduce_mean(z, 2, keepdims=True)

    first = check(function, generate_floats(1, 9, 9, 4), verify=False)
    source = check.directory / "model0.tflite"
    assert list_opaque_codes(source) == []
    assert assert_round_trip(source, generate_floats(1, 9, 9, 4))[0].operators == first.operators


@pytest.mark.parametrize(
    ("code", "table", "options", "count", "shape", "modelled"),
    [
        ("CONCATENATION", "ConcatenationOptions", {"axis": -1}, 2, [2, 1, 6], True),
        ("PACK", "PackOptions", {"axis": -1, "valuesCount": 2}, 2, [2, 1, 3, 2], True),
        ("SQUEEZE", "SqueezeOptions", {}, 1, [2, 3], True),
        ("SQUEEZE", "SqueezeOptions", {"squeezeDims": [-2]}, 1, [2, 3], True),
        ("ADD", None, {}, 2, [2, 1, 3], True),
        ("SOFTMAX", "SoftmaxOptions", {"beta": 0.5}, 1, [2, 1, 3], True),
        ("ADD", "AddOptions", {"fusedActivationFunction": 4}, 2, [2, 1, 3], False),
        ("ADD_N", None, {}, 3, [2, 1, 3], False),
        ("MATRIX_DIAG", None, {}, 1, [2, 1, 3, 3], False),
    ],
)
def test_equivalent_option_encodings(tmp_path, code, table, options, count, shape, modelled):
    s = TFLiteModelBuilder()
    y = s.add_operator(code, [s.add_input([2, 1, 3]) for _ in range(count)], s.add_tensor(shape), table, **options)
    source = s.save(tmp_path / "m.tflite", y)
    assert list_opaque_codes(source) == [code] * (not modelled)
    assert_round_trip(source, *(generate_floats(2, 1, 3, seed=seed) for seed in range(count)))


def test_stale_shapes_are_ignored(tmp_path):
    s = TFLiteModelBuilder()
    y = s.add_operator("TANH", [s.add_input([2, 3])], s.add_tensor([1, 3]))
    size = s.add_operator("SHAPE", [y], s.add_tensor([2], "int32"), "ShapeOptions", outType=schema.TensorType.INT32)
    _, output = assert_round_trip(s.save(tmp_path / "m.tflite", size), generate_floats(2, 3), verify=False)
    assert run_model(output, generate_floats(2, 3))[0].tolist() == [2, 3]


def test_opaque_operators_preserve_all_fields(tmp_path):
    s = TFLiteModelBuilder()
    intermediate = s.add_tensor([0], quant=(0.25, 3))
    y = s.add_operator(
        "Mystery",
        [s.add_input([4]), -1],
        s.add_tensor([4]),
        version=7,
        custom=b"\0\xffoptions",
        intermediates=[intermediate],
    )
    y = s.add_operator("STABLEHLO_TRANSPOSE", [y], s.add_tensor([4]), "StablehloTransposeOptions", permutation=[0])
    source, output = s.save(tmp_path / "m.tflite", y), tmp_path / "out.tflite"
    assert batchconv.convert(source, output).verification.status == "skipped"
    (graph,) = parse_model(output).subgraphs
    custom_operator, transpose = graph.operators
    assert read_op_versions(output) == {"Mystery": 7, "STABLEHLO_TRANSPOSE": 1}
    assert (custom_operator.customOptions.tobytes(), custom_operator.inputs[1]) == (b"\0\xffoptions", -1)
    quantization = graph.tensors[custom_operator.intermediates[0]].quantization
    assert (quantization.scale.tolist(), quantization.zeroPoint.tolist()) == ([0.25], [3])
    assert transpose.builtinOptions2.permutation.tolist() == [0]
    with pytest.raises(NotImplementedError):
        graph_interpreter.Interpreter().evaluate_node(
            next(node for node in read_graph(source) if node.op.name == "OPAQUE"), [generate_floats(4)]
        )


def write_recurrent_model(path):
    s = TFLiteModelBuilder()
    state = s.add_tensor([1, 8], isVariable=True, name="state")
    operands = [
        s.add_input([1, 4], name="x"),
        s.add_constant(generate_floats(8, 4)),
        s.add_constant(generate_floats(8, 8)),
        s.add_constant(generate_floats(8)),
        state,
    ]
    y = s.add_operator("RNN", operands, s.add_tensor([1, 8]), "RNNOptions", fusedActivationFunction=4)
    return s.save(
        path,
        state,
        s.add_operator("FULLY_CONNECTED", [y, s.add_constant(generate_floats(256, 8)), -1], s.add_tensor([1, 256])),
    )


def test_variable_tensors_keep_their_state(tmp_path):
    source = write_recurrent_model(tmp_path / "m.tflite")
    assert not np.allclose(
        run_model(source, generate_floats(1, 4), calls=3)[1], run_model(source, generate_floats(1, 4))[1]
    )
    _, output = assert_round_trip(source, generate_floats(1, 4), calls=3)
    assert [tensor.name for tensor in parse_model(output).subgraphs[0].tensors if tensor.isVariable] == [b"state"]


def test_calibrates_downstream_of_an_opaque_operator(tmp_path):
    samples = [{"x": generate_floats(1, 4, seed=seed)} for seed in range(16)]
    _, output = assert_round_trip(
        write_recurrent_model(tmp_path / "m.tflite"),
        samples[0]["x"],
        tolerance=0.1,
        quantize="int8",
        calibration=samples,
    )
    assert read_op_versions(output)["FULLY_CONNECTED"] == 4


def test_resource_variables_keep_their_order(tmp_path):
    module = tf.Module()
    module.total = tf.Variable(generate_floats(3))

    def update_total(x):
        before = module.total.read_value()
        module.total.assign_add(x)
        return before * 2 + module.total

    source = convert_with_tensorflow(tmp_path / "m.tflite", update_total, tf.TensorSpec([3]), module=module)
    assert "ASSIGN_VARIABLE" in assert_round_trip(source, generate_floats(3, seed=1), calls=3)[0].operators


def test_loops_branches_and_unknown_dimensions(tmp_path):
    def function(x, count):
        _, y = tf.while_loop(lambda i, _: i < count, lambda i, y: (i + 1, tf.tanh(y @ generate_floats(4, 4))), (0, x))
        return tf.cond(count > 1, lambda: y * 2, lambda: y - x)

    source = convert_with_tensorflow(
        tmp_path / "m.tflite", function, tf.TensorSpec([None, 4]), tf.TensorSpec([], tf.int32)
    )
    names = [details["name"] for details in Interpreter(str(source)).get_input_details()]
    for count in (1, 3):
        arrays = [np.array(count, np.int32) if "count" in name else generate_floats(5, 4) for name in names]
        result, _ = assert_round_trip(source, *arrays)
    assert {"WHILE", "IF"} <= result.operators.keys()
    assert [-1, 4] in [end.shape for end in result.signatures["serving_default"].inputs]


def test_hybrid_layers_are_unchanged(tmp_path):
    settings = {"optimizations": [tf.lite.Optimize.DEFAULT]}
    source = convert_with_tensorflow(
        tmp_path / "m.tflite", lambda x: x @ generate_floats(64, 64), tf.TensorSpec([1, 64]), **settings
    )
    assert read_op_versions(assert_round_trip(source, generate_floats(1, 64), tolerance=0)[1]) == read_op_versions(
        source
    )


def write_two_signature_model(path):
    s = TFLiteModelBuilder()
    s.model.signatureDefs = []
    for key, code in (("wave", "SIN"), ("grow", "EXP")):
        index = s.add_subgraph() if s.model.signatureDefs else 0
        s.graph.outputs = [
            s.add_operator(code, [s.add_input([2], name=f"{key}_in:0")], s.add_tensor([2], name="Call:0"))
        ]
        tensor_maps = [schema.TensorMapT("x", 0)], [schema.TensorMapT("y", 1)]
        s.model.signatureDefs.insert(0, schema.SignatureDefT(*tensor_maps, key, index))
    return s.save(path)


def test_signatures(tmp_path):
    source, x = write_two_signature_model(tmp_path / "m.tflite"), generate_floats(2)
    _, output = assert_round_trip(source, x)
    np.testing.assert_allclose(run_litert(output, {"x": x}, "grow")["y"], np.exp(x), rtol=1e-5)
    assert Interpreter(str(output)).get_input_details()[0]["name"] == "wave_in:0"
    assert list(batchconv.convert(source, output, signatures=["grow"]).signatures) == ["grow"]
    with pytest.raises(batchconv.ConversionError, match="Did you mean 'grow'"):
        batchconv.convert(source, output, signatures=["grows"])


def test_subgraph_extraction(tmp_path):
    source, head, tail = (
        write_conv_dense_model(tmp_path / "m.tflite"),
        tmp_path / "head.tflite",
        tmp_path / "tail.tflite",
    )
    batchconv.convert(source, head, outputs=["conv"])
    batchconv.convert(source, tail, inputs=["conv"])
    image = generate_floats(1, 6, 6, 3)
    np.testing.assert_allclose(run_model(tail, *run_model(head, image)), run_model(source, image), atol=1e-5)
    with pytest.raises(batchconv.ConversionError, match="'image': the outputs depend on this input"):
        batchconv.convert(source, tail, inputs=["flat"], outputs=["conv"])


def test_metadata_and_associated_files(tmp_path):
    s = TFLiteModelBuilder()
    for name in ("TFLITE_METADATA", "OfflineMemoryAllocation", "min_runtime_version"):
        s.model.metadata.append(schema.MetadataT(name, s.add_buffer(b"99.0")))
    source = s.save(tmp_path / "m.tflite", s.add_operator("SIN", [s.add_input([2])], s.add_tensor([2])))
    with zipfile.ZipFile(source, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
    result, output = assert_round_trip(source, generate_floats(2))
    assert read_metadata(output) == {"TFLITE_METADATA": b"99.0", "min_runtime_version": b"1.9.0".ljust(16, b"\0")}
    assert "OfflineMemoryAllocation" in result.warnings[0]
    with zipfile.ZipFile(output) as archive:
        assert archive.read("labels.txt") == b"cat\ndog\n"


@pytest.mark.parametrize("stored", ["float32", "float16"])
@pytest.mark.parametrize("mode", ["dynamic", "int8"])
def test_quantizes_a_float_file(tmp_path, stored, mode):
    samples = [{"image": generate_floats(1, 6, 6, 3, seed=seed)} for seed in range(8)]
    source = write_conv_dense_model(tmp_path / "m.tflite", stored)
    _, output = assert_round_trip(source, samples[0]["image"], tolerance=0.3, quantize=mode, calibration=samples)
    (matrix,) = [tensor for tensor in parse_model(output).subgraphs[0].tensors if tensor.shape.tolist() == [16, 144]]
    assert matrix.type == schema.TensorType.INT8


def test_float16_weights_stay_small(tmp_path):
    _, output = assert_round_trip(write_conv_dense_model(tmp_path / "m.tflite", "float16"), generate_floats(1, 6, 6, 3))
    assert output.stat().st_size < 16 * 144 * 4


def test_sparse_weights(tmp_path):
    s, sparse, dense = TFLiteModelBuilder(), schema.DimensionType.SPARSE_CSR, schema.DimensionMetadataT
    rows = dense(sparse, 0, 1, schema.Int32VectorT([0, 1, 3]), 1, schema.Int32VectorT([1, 0, 1]))
    layout = schema.SparsityParametersT([0, 1, 2], [1], [dense(denseSize=2), rows, dense(denseSize=2)])
    weights = s.add_operator(
        "DENSIFY", [s.add_constant(generate_floats(6), shape=[2, 4], sparsity=layout)], s.add_tensor([2, 4])
    )
    y = s.add_operator(
        "FULLY_CONNECTED", [s.add_input([1, 4]), weights, -1], s.add_tensor([1, 2]), "FullyConnectedOptions"
    )
    assert assert_round_trip(s.save(tmp_path / "m.tflite", y), generate_floats(1, 4))[0].operators == {
        "FULLY_CONNECTED": 1
    }


def test_undo_weights_shuffling(tmp_path):
    unshuffled = generate_uint8(8, 32, low=1)
    shuffled = [
        unshuffled[row + i, column + j] ^ 0x80
        for row in (0, 4)
        for column in (0, 16)
        for i in range(4)
        for j in range(16)
    ]
    s = TFLiteModelBuilder()
    operands = [
        s.add_input([1, 32], "uint8", (1 / 128, 128)),
        s.add_constant(shuffled, np.uint8, [8, 32], quant=(1 / 128, 128)),
        s.add_constant(np.arange(8) * 100, np.int32, quant=(1 / 128**2, 0)),
    ]
    results = [s.add_tensor([1, 8], "int16", (1 / 4096, 0)), s.add_tensor([1, 32], "uint8", (1 / 128, 128))]
    s.add_operator("FULLY_CONNECTED", operands, results, "FullyConnectedOptions", version=2, weightsFormat=1)
    result, output = assert_round_trip(s.save(tmp_path / "m.tflite", results[0]), generate_uint8(1, 32), tolerance=1)
    model = parse_model(output)
    (layer,), tensors = model.subgraphs[0].operators, model.subgraphs[0].tensors
    assert (layer.builtinOptions.weightsFormat, len(layer.outputs)) == (0, 1)
    assert model.buffers[tensors[layer.inputs[1]].buffer].data.tobytes() == unshuffled.tobytes()
    assert {step.name: step.did for step in result.passes}["UndoWeightsShuffling"] == {"weights restored": 1}


def test_verification_catches_a_misread_option(tmp_path, monkeypatch):
    s = TFLiteModelBuilder()
    y = s.add_operator("LEAKY_RELU", [s.add_input([64])], s.add_tensor([64]), "LeakyReluOptions", alpha=0.5)
    decode = subgraph.decode
    monkeypatch.setattr(subgraph, "decode", lambda *arguments: replace(decode(*arguments), alpha=0.25))
    with pytest.raises(batchconv.ConversionError, match="differs from the source file's"):
        batchconv.convert(s.save(tmp_path / "m.tflite", y), tmp_path / "out.tflite")


def test_an_axis_that_is_both_shrunk_and_masked(tmp_path):
    s = TFLiteModelBuilder()
    operands = [s.add_input([3, 2]), *(s.add_constant(bound, np.int32) for bound in ([1, 0], [2, 2], [1, 1]))]
    y = s.add_operator(
        "STRIDED_SLICE", operands, s.add_tensor([2]), "StridedSliceOptions", beginMask=1, shrinkAxisMask=1
    )
    assert_round_trip(s.save(tmp_path / "m.tflite", y), generate_floats(3, 2), verify=False)
