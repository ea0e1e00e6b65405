"""A corrupt or malicious file is converted or rejected, and never raises another exception."""

import zipfile

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import batchconv
from tests.readers.tflite.model_builder import TFLiteModelBuilder, generate_floats, write_mixed_op_model


def assert_rejected(source, reason):
    with pytest.raises(batchconv.ConversionError, match=reason):
        batchconv.convert(source, source.with_name("out.tflite"), verify=False)


@pytest.fixture(scope="module")
def valid_model(tmp_path_factory):
    return write_mixed_op_model(tmp_path_factory.mktemp("valid") / "m.tflite")


@pytest.mark.parametrize("fraction", [0.01, 0.3, 0.9])
def test_rejects_truncated_file(valid_model, tmp_path, fraction):
    content = valid_model.read_bytes()
    (tmp_path / "m.tflite").write_bytes(content[: int(len(content) * fraction)])
    assert_rejected(tmp_path / "m.tflite", "not a valid TFLite file")


def test_constant_shorter_than_its_shape(tmp_path):
    s = TFLiteModelBuilder()
    y = s.add_operator(
        "ADD", [s.add_input([1]), s.add_constant(generate_floats(4), shape=[2**20, 2**20])], s.add_tensor([1])
    )
    assert_rejected(s.save(tmp_path / "m.tflite", y), "requires 4398046511104 bytes, but its buffer has 16")


def test_tensor_without_a_value(tmp_path):
    s = TFLiteModelBuilder()
    y = s.add_operator("SIN", [s.add_tensor([1], name="undefined")], s.add_tensor([1]))
    assert_rejected(s.save(tmp_path / "m.tflite", y), "'undefined' is read before it is defined")


def add_subgraph_call(s, index):
    s.graph.outputs = [s.add_tensor([1])]
    operands = [s.add_input([1], "bool")] * 2
    s.add_operator("IF", operands, s.graph.outputs, "IfOptions", thenSubgraphIndex=index, elseSubgraphIndex=index)


def test_recursion(tmp_path):
    add_subgraph_call(s := TFLiteModelBuilder(), 0)
    assert_rejected(s.save(tmp_path / "m.tflite"), "subgraph 0 is recursive")


def test_rejects_exponentially_nested_subgraphs(tmp_path):
    s = TFLiteModelBuilder()
    for level in range(1, 30):
        add_subgraph_call(s, level)
        s.add_subgraph()
    s.graph.outputs = [s.add_operator("CAST", [s.add_input([1], "bool")], s.add_tensor([1]))]
    assert_rejected(s.save(tmp_path / "m.tflite"), "exceed the read limit")


def test_weights_containing_zip_signature(tmp_path):
    s, zip_signature = TFLiteModelBuilder(), np.frombuffer(b"PK\5\6" + bytes(range(1, 29)), np.int32)
    source = s.save(
        tmp_path / "m.tflite",
        s.add_operator("ADD", [s.add_input([8], "int32"), s.add_constant(zip_signature)], s.add_tensor([8], "int32")),
    )
    assert batchconv.convert(source, tmp_path / "out.tflite", verify=False).operators == {"ADD": 1}


def test_rejects_zip_bomb(valid_model, tmp_path):
    source = tmp_path / "m.tflite"
    source.write_bytes(valid_model.read_bytes())
    with zipfile.ZipFile(source, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("labels.txt", bytes(1 << 22))
    assert_rejected(source, "would expand to more than 64 times")


def test_signature_that_omits_an_output(tmp_path):
    s = TFLiteModelBuilder()
    x = s.add_input([2])
    y, z = (s.add_operator(code, [x], s.add_tensor([2])) for code in ("SIN", "COS"))
    s.model.signatureDefs = [schema.SignatureDefT([schema.TensorMapT("x", x)], [schema.TensorMapT("y", y)], "main")]
    result = batchconv.convert(s.save(tmp_path / "m.tflite", y, z), tmp_path / "out.tflite")
    assert result.verification.status == "verified" and len(result.signatures["main"].outputs) == 2
