"""Constructors of GraphDef messages, including invalid ones that TensorFlow would reject."""

import numpy as np

from batchconv.readers.tensorflow import messages_pb2 as pb

_DTYPES = {"float32": pb.DT_FLOAT, "int32": pb.DT_INT32, "int64": pb.DT_INT64, "bool": pb.DT_BOOL}


def shape(*dims):
    return pb.TensorShapeProto(dim=[{"size": dim} for dim in dims])


def node(name, op, *inputs, **attributes):
    return pb.NodeDef(name=name, op=op, input=inputs, attr=attributes)


def placeholder(name, *dims, dtype="float32"):
    return node(name, "Placeholder", dtype={"type": _DTYPES[dtype]}, shape={"shape": shape(*dims)})


def raw_constant(name, dims, content=b"", dtype="float32", **values):
    tensor = pb.TensorProto(dtype=_DTYPES[dtype], tensor_shape=shape(*dims), tensor_content=content, **values)
    return node(name, "Const", value={"tensor": tensor}, dtype={"type": tensor.dtype})


def constant(name, value, dtype="float32"):
    array = np.asarray(value, dtype)
    return raw_constant(name, array.shape, array.tobytes(), dtype)


def write(path, *nodes, producer=1000):
    """Write a GraphDef of `nodes`, which are NodeDefs and FunctionDefs, and return `path`."""
    library = {"function": [part for part in nodes if isinstance(part, pb.FunctionDef)]}
    nodes = [part for part in nodes if isinstance(part, pb.NodeDef)]
    path.write_bytes(pb.GraphDef(node=nodes, library=library, versions={"producer": producer}).SerializeToString())
    return path


def function(name, *nodes):
    """Return a FunctionDef with one float parameter, `a`, that returns the output of the last of `nodes`."""
    signature = {"name": name, "input_arg": [{"name": "a", "type": 1}], "output_arg": [{"name": "r", "type": 1}]}
    return pb.FunctionDef(signature=signature, node_def=nodes, ret={"r": f"{nodes[-1].name}:output:0"})


def call(name, callee, operand):
    return node(name, "PartitionedCall", operand, f={"func": {"name": callee}}, Tout={"list": {"type": [1]}})


def ints(*values):
    return {"list": {"i": values}}
