"""The op registry is complete, and each op's options survive encoding, serialization and decoding."""

import dataclasses
import importlib
import itertools
import pkgutil

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from batchconv import ir, ops
from batchconv.ir import Builtin, Op
from batchconv.ir.options_table import Elements, EnumCode, TypeCode, Vector
from batchconv.ir.types import F32, I32, I64
from batchconv.ops.registry import OPS
from batchconv.readers.tflite.decoding import DECODABLE_OPS, decode
from batchconv.readers.tflite.tensors import DTYPES

TYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}
OPS_WITH_OPTIONS = [op for op in OPS if op.options_table.name]


def get_label(op):
    return op.__name__ if isinstance(op, type) else op.name


def test_registry_lists_every_op():
    values = [
        value
        for package in (ir, ops)
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        for value in vars(importlib.import_module(module.name)).values()
    ]
    classes = {value for value in values if isinstance(value, type) and issubclass(value, Op)}
    instances = [value for value in values if isinstance(value, Op)]
    base_classes = {base for cls in classes for base in cls.__bases__ if not hasattr(base, "name")}
    instance_classes = {type(op) for op in OPS}
    assert classes - base_classes - instance_classes == {op for op in OPS if isinstance(op, type)}
    assert [op for op in instances if op not in OPS and type(op) not in OPS] == []
    assert len(set(OPS)) == len(OPS)


def test_each_operator_has_one_decodable_op():
    names = [op.name for op in OPS if op.decodable]
    assert len(set(names)) == len(names)


def generate_fields(definition):
    """Yield every combination of enum and boolean values, with distinct numbers in the numeric fields."""
    table, numbers = definition.options_table, itertools.count(2)
    field_types = {field.name: field.type for field in dataclasses.fields(definition)}
    choices = {table.result_dtype_field: [I64]} if table.result_dtype_field else {}
    for name, mapping in table.fields.items():
        match mapping:
            case EnumCode():
                choices[name] = list(mapping.codes)
            case TypeCode():
                choices[name] = [I32, I64]
            case Elements():
                choices[name] = [tuple(next(numbers) for _ in mapping.schema_fields)]
            case Vector():
                choices[name] = [(next(numbers), next(numbers))]
            case _:
                choices[name] = [False, True] if field_types[name] is bool else [field_types[name](next(numbers))]
    for values in itertools.product(*choices.values()):
        yield dict(zip(choices, values))


def serialize_and_parse(builtin):
    if not builtin.table:
        return builtin
    table_class, builder = getattr(schema, builtin.table + "T"), flatbuffers.Builder()
    values = {key: TYPE_CODES[v] if isinstance(v, np.dtype) else v for key, v in builtin.fields.items()}
    builder.Finish(table_class(**values).Pack(builder))
    return builtin._replace(fields=vars(table_class.InitFromPackedBuf(builder.Output())))


@pytest.mark.parametrize("definition", DECODABLE_OPS.values(), ids=get_label)
def test_round_trip(definition):
    for fields in generate_fields(definition):
        if isinstance(definition, type):
            op = definition(**fields)
        else:
            op = dataclasses.replace(definition, **fields) if fields else definition
        assert decode(serialize_and_parse(op.encode()), I64) == op


@pytest.mark.parametrize("definition", OPS_WITH_OPTIONS, ids=get_label)
def test_mapping_names_existing_fields(definition):
    table = definition.options_table
    schema_fields = [key for mapping in table.fields.values() for key in mapping.schema_fields]
    schema_fields += [*table.constants, *table.subgraph_fields]
    assert len(set(schema_fields)) == len(schema_fields)
    assert set(schema_fields) <= vars(getattr(schema, table.name + "T")()).keys()
    assert table.fields.keys() <= {field.name for field in dataclasses.fields(definition)}


@pytest.mark.parametrize(
    "builtin",
    [
        Builtin("MUL", "MulOptions", {"fusedActivationFunction": schema.ActivationFunctionType.TANH}),
        Builtin("ADD", "AddOptions", {"potScaleInt16": True}),
        Builtin("MUL", "AddOptions", {"fusedActivationFunction": 0}),
        Builtin("CONCATENATION", "ConcatenationOptions", {"axis": 1, "fusedActivationFunction": 1}),
        Builtin("STRIDED_SLICE", "StridedSliceOptions", {"ellipsisMask": 1}),
        Builtin("GATHER", "GatherOptions", {"axis": -1}),
        Builtin("MIRROR_PAD", "MirrorPadOptions", {"mode": 2}),
        Builtin("SHAPE", "ShapeOptions", {"outType": 127}),
        Builtin("BUCKETIZE", "BucketizeOptions", {"boundaries": [1.0]}),
        Builtin("VAR_HANDLE", "VarHandleOptions", {"container": b"", "sharedName": b"v"}),
        Builtin("FAKE_QUANT", "FakeQuantOptions", {"min": 0.0, "max": 1.0, "numBits": 8}),
        Builtin("RANDOM_UNIFORM", "RandomOptions"),
        Builtin("WHILE", "WhileOptions"),
        Builtin("ABS", custom_options=b""),
    ],
    ids=lambda builtin: builtin.code,
)
def test_unrepresentable_operator_stays_opaque(builtin):
    assert decode(builtin, F32) is None
