"""Importer signatures are schemas, which must agree with TensorFlow's op registry."""

import runpy
from pathlib import Path

import numpy as np
import tensorflow  # noqa: F401  (fills the registry)
from tensorflow.compiler.tf2xla.ops import gen_xla_ops  # noqa: F401
from tensorflow.python.framework import op_def_registry

from batchconv.readers.tensorflow import messages_pb2 as pb
from batchconv.readers.tensorflow.registry import IMPORTERS, decode_attribute

SCHEMAS = [(name, importer, schema) for name, importer in IMPORTERS.items() if (schema := op_def_registry.get(name))]

# Attributes that no importer needs, on any op.
HINTS = {
    *("a_is_sparse", "b_is_sparse", "use_cudnn_on_gpu"),  # choose among kernels
    *("grad_a", "grad_b", "grad_x", "grad_y", "sparse_gradient"),  # for training
    *("message", "tensor_array_name"),  # diagnostic text
    "validate_indices",  # valid inputs give the same result
}
# The other attributes that importers ignore, with the ops that ignore them.
IGNORED = {
    # The result is one of those that the op allows.
    "sorted": "TopK TopKV2",
    "init": "Empty",
    "recall_target": "ApproxTopK",
    "reduction_input_size_override": "ApproxTopK",
    # The operands determine them.
    "shape": "AccumulateNV2 ParallelConcat",
    "groups": "Conv",
    "num_args": "_FusedConv2D",
    "OUTPUT_RAGGED_RANK": "RaggedGather",
    "Tcomplex": "RFFT RFFT2D RFFT3D RFFTND",
    "Treal": "IRFFT IRFFT2D IRFFT3D IRFFTND",
    "Tout": "Real Imag ComplexAbs Complex Angle",
    "dtype": "ResourceGather ResourceGatherNd ReadVariableOp TensorArrayReadV3 TensorArrayGatherV3 TensorArrayConcatV3",
    "element_dtype": """TensorListGetItem TensorListPopBack TensorListStack TensorListGather TensorListConcat
        TensorListConcatV2""",
    # TensorFlow has a kernel for only one value.
    "Tactivation": "QuantizedMatMul",
    "Toutput": "QuantizedMatMul QuantizedMul QuantizedAdd",
    "out_type": """QuantizedConv2D QuantizedBiasAdd QuantizedRelu QuantizedRelu6
        QuantizedBatchNormWithGlobalNormalization""",
    # They only enable additional runtime checks.
    "clear_after_read": "TensorArrayV3",
    "identical_element_shapes": "TensorArrayV3",
    "num_elements": "TensorListStack",
}


def is_same_default(name, actual, expected):
    if isinstance(expected, float):
        return np.float32(actual) == np.float32(expected)
    # () is valid for every rank
    return actual == expected or (name == "dilations" and actual == () and set(expected) == {1})


def test_nearly_every_importer_is_of_a_registered_op():
    assert IMPORTERS.keys() - {name for name, _, _ in SCHEMAS} <= {
        "TFLite_Detection_PostProcess",
        "ImageProjectiveTransform",
        "FusedDepthwiseConv2dNative",
    }


def test_defaults_match_tensorflow():
    """Saved graphs omit the attributes that equal their defaults."""
    mismatches = []
    for name, importer, schema in SCHEMAS:
        defaults = importer.function.__kwdefaults__ or {}
        mismatches += [(name, absent) for absent in importer.required - {attribute.name for attribute in schema.attr}]
        for attribute in schema.attr:
            if attribute.name in importer.attributes and attribute.HasField("default_value"):
                expected = decode_attribute(pb.AttrValue.FromString(attribute.default_value.SerializeToString()))
                if attribute.name not in defaults or not is_same_default(
                    attribute.name, defaults[attribute.name], expected
                ):
                    mismatches.append((name, attribute.name))
    assert mismatches == []


def test_output_names_match_tensorflow():
    """Inside functions, results are referred to by these names."""
    mismatches = []
    for name, importer, schema in SCHEMAS:
        expected = [output.name for output in schema.output_arg]
        if (len(expected) > 1 and not importer.outputs) or any(map(str.__ne__, importer.outputs, expected)):
            mismatches.append((name, expected))
    assert mismatches == []


def test_every_ignored_attribute_is_listed():
    ignored = set()
    for name, importer, schema in SCHEMAS:
        from_operands = {key for x in schema.input_arg for key in (x.type_attr, x.number_attr, x.type_list_attr)}
        unread = {attribute.name for attribute in schema.attr} - from_operands - set(importer.attributes) - HINTS
        ignored |= {(attribute, name) for attribute in unread}
    assert ignored == {(attribute, name) for attribute, names in IGNORED.items() for name in names.split()}


def test_ops_page_is_up_to_date():
    script = runpy.run_path(str(Path(__file__).parents[3] / "scripts" / "generate_ops_page.py"))
    assert script["PAGE"].read_text() == script["render"](), "run scripts/generate_ops_page.py"
