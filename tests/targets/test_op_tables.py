"""Every op is in every table, or in that table's explicit list of exceptions."""

import ast
from pathlib import Path

import pytest

import batchconv
from batchconv.ir.traits import ScaleConstraint
from batchconv.ops.registry import OPS
from batchconv.targets import LITERT, xnnpack
from batchconv.targets.litert import release_history
from batchconv.targets.litert.kernels import SATURATING_OPS
from batchconv.targets.target import CUSTOM
from batchconv.writers.graphdef.exporters import EXPORTERS


def get_row_name(op):
    return CUSTOM if op.is_foreign else op.name


NAMES = set(map(get_row_name, OPS))
STRUCTURAL = {"ABSENT", "AFTER", "CONST", "INPUT", "PICK", "VARIABLE_TENSOR"}
ALWAYS_LOWERED = {"ERF", "ERFC"}
CUSTOM_OPERATORS = {"AudioSpectrogram", "Mfcc", "TFLite_Detection_PostProcess", CUSTOM}
ALIASES = {"COPY", "INITIAL_STATE", "OPAQUE"}  # written as other operators
NOT_IN_GRAPHDEF = {
    *("ASSIGN_VARIABLE", "CALL_ONCE", "READ_VARIABLE", "VAR_HANDLE", "IF", "WHILE", "OPAQUE", "QUANTIZE"),
    *("INITIAL_STATE", "UNIDIRECTIONAL_SEQUENCE_LSTM"),
    *("HASHTABLE", "HASHTABLE_FIND", "HASHTABLE_IMPORT", "HASHTABLE_SIZE"),
    *("MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM", "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5"),
}
# LiteRT has quantized kernels for these, which only a quantized source uses.
UNQUANTIZED_DESPITE_KERNEL = {
    *("EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"),
    *("DIV", "QUANTIZE", "DEQUANTIZE", "TFLite_Detection_PostProcess"),
}


def test_litert_has_one_row_for_each_op():
    assert set(LITERT.kernels) == NAMES
    without_kernel = {name for name, row in LITERT.kernels.items() if row.checks_operands and not row.dtypes}
    assert without_kernel == STRUCTURAL | ALWAYS_LOWERED


def test_workaround_tables_name_existing_ops():
    assert xnnpack.APPROXIMATED_OPS | SATURATING_OPS <= NAMES


def test_graphdef_writer_covers_each_op():
    assert set(EXPORTERS) == NAMES - STRUCTURAL - CUSTOM_OPERATORS - NOT_IN_GRAPHDEF


@pytest.mark.parametrize("name", sorted(NAMES - STRUCTURAL - ALWAYS_LOWERED - CUSTOM_OPERATORS - ALIASES))
def test_release_history_covers_each_version(name):
    release_count = len(release_history.VERSIONS.get(name, "").split())
    release_count += sum(name in codes.split() for codes in release_history.SINGLE_VERSIONS.values())
    row = LITERT.kernels[name]
    assert release_count >= max([1, *row.dtypes.values(), *row.quantized.values()])


@pytest.mark.parametrize("op", OPS, ids=get_row_name)
def test_quantization_traits_agree_with_litert(op):
    name, row, constraint = get_row_name(op), LITERT.get_kernel(op), op.scale_constraint
    assert (op.fixed_output is not None) == (constraint is ScaleConstraint.FIXED_OUTPUT)
    if constraint is ScaleConstraint.UNQUANTIZED:
        assert bool(row.quantized) == (name in UNQUANTIZED_DESPITE_KERNEL)
    elif constraint is not ScaleConstraint.TRAINED and name not in STRUCTURAL:
        assert any(dtype.itemsize == 1 for dtype in (row.dtypes if op.moves_data else row.quantized))


@pytest.mark.parametrize("package", ["builder", "decompositions", "interpreter", "passes", "quantize", "writers"])
def test_package_has_no_op_name_literals(package):
    paths = sorted((Path(batchconv.__file__).parent / package).rglob("*.py"))
    assert paths
    names = NAMES - {CUSTOM, "RFFT2D"}  # also a name in TFLite's schema, and the name of a TensorFlow op
    for path in paths:
        literals = {node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)}
        assert not literals & names, path
