"""NodeDef serialization. Concatenated GraphDefs parse as one, so each node is written when it is created."""

import re
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, Node, TensorType, types
from batchconv.ir.types import I32, STRING
from batchconv.readers.tensorflow import messages_pb2 as pb
from gpu_kernels import HostArray

_MAX_FILE_BYTES = 2**31 - 2**20  # leaves a margin for the last node's other fields
_PRODUCER = 1000  # any version after 21 distinguishes a scalar shape from an unknown shape
_SAME_NAME_DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 complex64 complex128"
_DATA_TYPES: dict[DType, int] = {
    types.F16: pb.DT_HALF,
    types.BF16: pb.DT_BFLOAT16,
    types.F32: pb.DT_FLOAT,
    types.F64: pb.DT_DOUBLE,
    STRING: pb.DT_STRING,
    **{np.dtype(name): getattr(pb, f"DT_{name.upper()}") for name in _SAME_NAME_DTYPES.split()},
}


class Tensor(NamedTuple):
    name: str
    dtype: DType


Operand = Node | Tensor | HostArray


def _encode_dtype(dtype: DType) -> int:
    if dtype not in _DATA_TYPES:
        raise DiagnosticError(f"a frozen GraphDef cannot hold {types.get_dtype_name(dtype)} values")
    return _DATA_TYPES[dtype]


def _encode_shape(dims: Sequence[object]) -> dict[str, Any]:
    return {"dim": [{"size": dim if isinstance(dim, int) else -1} for dim in dims]}


def _encode_attribute(value: Any) -> dict[str, Any]:
    """Return the fields of the AttrValue that holds `value`."""
    if isinstance(value, np.dtype):
        return {"type": _encode_dtype(value)}
    if isinstance(value, TensorType):
        return {"shape": _encode_shape(value.shape) if value.ranked else {"unknown_rank": True}}
    if isinstance(value, np.ndarray):
        content = {"string_val": [*value.flat]} if value.dtype == STRING else {"tensor_content": value.tobytes()}
        return {"tensor": {"dtype": _encode_dtype(value.dtype), "tensor_shape": _encode_shape(value.shape), **content}}
    if isinstance(value, str):
        return {"s": value.encode()}
    if isinstance(value, float | np.floating):
        return {"f": float(value)}
    if isinstance(value, int | np.integer):
        return {"b": value} if isinstance(value, bool) else {"i": int(value)}
    items = [*map(_encode_attribute, value)]
    return {"list": {field: [item[field] for item in items] for field in (items[0] if items else ())}}


def sanitize_node_name(text: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_./-]", "_", text.removesuffix(":0"))
    return name if re.match(r"[A-Za-z0-9.]", name) else f"t{name}"


class NodeWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._name_counts = file, dict[str, int]()
        self.tensors: dict[Node, Tensor] = {}
        self.pivot: Tensor | None = None  # the control dependency of constants in the current loop or branch
        self.stem = ""  # the name prefix of subsequent nodes
        file.write(pb.GraphDef(versions=pb.GraphDef.Versions(producer=_PRODUCER)).SerializeToString())

    def reserve_name(self, text: str) -> str:
        name = stem = sanitize_node_name(text)
        while name in self._name_counts:
            self._name_counts[stem] += 1
            name = f"{stem}_{self._name_counts[stem]}"
        self._name_counts[name] = 0
        return name

    def add(self, op: str, dtype: DType, operands: Sequence[Operand], /, name: str = "", **attributes: Any) -> Tensor:
        inputs = [self.get_tensor(operand).name for operand in operands]
        if self.pivot is not None and not inputs:
            inputs.append(f"^{self.pivot.name}")
        name = name or self.reserve_name(self.stem or op)
        constant_bytes = sum(value.nbytes for value in attributes.values() if isinstance(value, np.ndarray))
        if self._file.tell() + constant_bytes > _MAX_FILE_BYTES:
            raise DiagnosticError("a GraphDef cannot be larger than 2 GiB")
        graph = pb.GraphDef()
        graph.node.add(
            name=name,
            op=op,
            input=inputs,
            attr={k: pb.AttrValue(**_encode_attribute(v)) for k, v in attributes.items()},
        )
        self._file.write(graph.SerializeToString(deterministic=True))
        return Tensor(name, dtype)

    def apply(self, op: str, *operands: Operand, **attributes: Any) -> Tensor:
        """Add an `op` whose `T` attribute and result have the dtype of `operands[0]`."""
        return self.add(op, operands[0].dtype, operands, T=operands[0].dtype, **attributes)

    def get_tensor(self, operand: Operand) -> Tensor:
        if isinstance(operand, Tensor):
            return operand
        if isinstance(operand, np.ndarray):
            name = self.reserve_name(f"{self.stem}/const")
            return self.add("Const", operand.dtype, (), name, value=operand, dtype=operand.dtype)
        if operand not in self.tensors:
            value = operand.value
            assert value is not None
            self.tensors[operand] = self.get_tensor(np.asarray(value))
        return self.tensors[operand]

    def transpose(self, x: Node, *order: int) -> Operand:
        if (value := x.value) is not None:
            return value.transpose(order)
        return self.apply("Transpose", x, np.array(order, I32))

    def reshape(self, x: Operand, *dims: int) -> Operand:
        return x.reshape(dims) if isinstance(x, np.ndarray) else self.apply("Reshape", x, np.array(dims, I32))
