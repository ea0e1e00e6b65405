"""Builds TFLite files with the generated schema classes, independently of batchconv, and runs them."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import batchconv

BUILTIN = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
_NAMES = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}


class TFLiteModelBuilder:
    def __init__(self):
        self.model = schema.ModelT(3, [], [], buffers=[schema.BufferT()], metadata=[])
        self.add_subgraph()

    def add_subgraph(self):
        self.graph = schema.SubGraphT([], [], [], [])
        self.model.subgraphs.append(self.graph)
        return len(self.model.subgraphs) - 1

    def add_tensor(self, shape, dtype="float32", quant=None, name=None, **fields):
        """`quant` is a scale and a zero point."""
        code = getattr(schema.TensorType, str(dtype).upper())
        tensor = schema.TensorT(list(shape), code, name=name or f"t{len(self.graph.tensors)}", **fields)
        if quant:
            tensor.quantization = schema.QuantizationParametersT(scale=[quant[0]], zeroPoint=[quant[1]])
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def add_input(self, *arguments, **fields):
        self.graph.inputs.append(self.add_tensor(*arguments, **fields))
        return self.graph.inputs[-1]

    def add_constant(self, value, dtype=None, shape=None, **fields):
        value = np.asarray(value, dtype)
        buffer = self.add_buffer(value.tobytes())
        return self.add_tensor(
            value.shape if shape is None else shape, value.dtype, buffer=buffer, hasRank=True, **fields
        )

    def add_buffer(self, data):
        self.model.buffers.append(schema.BufferT(np.frombuffer(data, np.uint8)))
        return len(self.model.buffers) - 1

    def add_operator(self, code, inputs, outputs, table=None, version=1, custom=None, intermediates=None, **options):
        number = getattr(schema.BuiltinOperator, code if custom is None else "CUSTOM")
        name = None if custom is None else code
        self.model.operatorCodes.append(schema.OperatorCodeT(min(number, 127), name, version, number))
        results = outputs if isinstance(outputs, list) else [outputs]
        operator = schema.OperatorT(len(self.model.operatorCodes) - 1, inputs, results, intermediates=intermediates)
        operator.customOptions = custom and np.frombuffer(custom, np.uint8)
        if table and hasattr(schema.BuiltinOptions, table):
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, table)
            operator.builtinOptions = getattr(schema, table + "T")(**options)
        elif table:
            operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, table)
            operator.builtinOptions2 = getattr(schema, table + "T")(**options)
        self.graph.operators.append(operator)
        return outputs

    def save(self, path, *outputs):
        self.model.subgraphs[0].outputs = [*self.model.subgraphs[0].outputs, *outputs]
        builder = flatbuffers.Builder(1024)
        builder.Finish(self.model.Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())
        return path


def parse_model(path):
    return schema.ModelT.InitFromPackedBuf(path.read_bytes())


def read_op_versions(path):
    codes = parse_model(path).operatorCodes
    return {code.customCode.decode() if code.customCode else _NAMES[code.builtinCode]: code.version for code in codes}


def read_metadata(path):
    model = parse_model(path)
    return {entry.name.decode(): model.buffers[entry.buffer].data.tobytes() for entry in model.metadata}


def run_model(path, *arrays, calls=1, resolver=BUILTIN):
    """Invoke the model at `path` `calls` times, and return the last outputs in order."""
    interpreter = Interpreter(model_path=str(path), experimental_op_resolver_type=resolver)
    inputs = [details["index"] for details in interpreter.get_input_details()]
    for index, array in zip(inputs, arrays, strict=True):
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()
    for _ in range(calls):
        for index, array in zip(inputs, arrays):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
    return [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]


def assert_round_trip(source, *arrays, calls=1, tolerance=1e-5, **options):
    """Convert `source`, assert that its outputs are unchanged, and return the result and the output path."""
    output = source.with_name(source.stem + "_again.tflite")
    result = batchconv.convert(source, output, **options)
    for actual, expected in zip(
        run_model(output, *arrays, calls=calls), run_model(source, *arrays, calls=calls), strict=True
    ):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=0, atol=tolerance)
    return result, output


def generate_floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(-1, 1, shape).astype(np.float32)


def generate_uint8(*shape, seed=0, low=0, high=256):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(np.uint8)


def write_conv_dense_model(path, weights_dtype="float32"):
    """Write a convolution with an unfused scale and activation, followed by a dense layer with no bias."""
    s = TFLiteModelBuilder()

    def add_weights(*shape, name):
        stored = s.add_constant(generate_floats(*shape), weights_dtype, name=name)
        return (
            stored
            if weights_dtype == "float32"
            else s.add_operator("DEQUANTIZE", [stored], s.add_tensor(shape), version=3)
        )

    operands = [
        s.add_input([1, 6, 6, 3], name="image"),
        add_weights(8, 3, 3, 3, name="filter"),
        add_weights(8, name="bias"),
    ]
    y = s.add_operator(
        "CONV_2D", operands, s.add_tensor([1, 3, 6, 8], name="conv"), "Conv2DOptions", strideH=2, strideW=1
    )
    y = s.add_operator("MUL", [y, s.add_constant(generate_floats(8, seed=1))], s.add_tensor([1, 3, 6, 8]), "MulOptions")
    y = s.add_operator("RELU", [y], s.add_tensor([1, 3, 6, 8], name="features"))
    y = s.add_operator("RESHAPE", [y], s.add_tensor([1, 144], name="flat"), "ReshapeOptions", newShape=[1, 144])
    y = s.add_operator(
        "FULLY_CONNECTED", [y, add_weights(16, 144, name="matrix"), -1], s.add_tensor([1, 16], name="logits")
    )
    return s.save(path, y)


def write_mixed_op_model(path):
    """Write a model that consists mostly of tables, so that most byte mutations affect one."""
    s = TFLiteModelBuilder()
    operands = [
        s.add_input([1, 4, 4, 1]),
        s.add_constant(generate_floats(2, 1, 1, 1)),
        s.add_constant(generate_floats(2)),
    ]
    y = s.add_operator("CONV_2D", operands, s.add_tensor([1, 4, 4, 2]), "Conv2DOptions", strideH=1, strideW=1)
    halves = [s.add_tensor([1, 4, 4, 1]), s.add_tensor([1, 4, 4, 1])]
    s.add_operator("SPLIT", [s.add_constant(3, np.int32), y], halves, "SplitOptions", numSplits=2)
    y = s.add_operator("ADD_N", halves, s.add_tensor([1, 4, 4, 1]))
    y = s.add_operator("SQUEEZE", [y], s.add_tensor([4, 4]), "SqueezeOptions", squeezeDims=[0, 3])
    y = s.add_operator("QUANTIZE", [y], s.add_tensor([4, 4], "uint8", (0.1, 3)))
    y = s.add_operator("RESHAPE", [y, s.add_constant([-1], np.int32)], s.add_tensor([16], "uint8", (0.1, 3)))
    return s.save(path, y)
