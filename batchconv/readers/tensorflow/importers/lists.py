"""TensorList and TensorArray."""

from dataclasses import replace
from typing import Any

from batchconv.builder import Builder, Size
from batchconv.decompositions import tensor_list
from batchconv.decompositions.tensor_list import DenseList, ElementShape, TensorList, UnallocatedList
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, Node, SymbolicDim
from batchconv.ir.types import I64
from batchconv.readers.tensorflow.registry import importer
from batchconv.readers.tensorflow.values import ArrayHandle

Dims = tuple[int, ...] | None
_LIST = {0: TensorList}


def _to_size(b: Builder, x: Node) -> Size:
    x = b.to_int32(x)
    return x.require_int("size") if x.is_constant else b.reshape(x, []) if x.rank else x


def _parse_shape_attribute(dims: Dims) -> ElementShape:
    return None if dims is None else tuple(None if dim < 0 else dim for dim in dims)


def _parse_shape_operand(b: Builder, shape: Node) -> ElementShape:
    """Parse an element shape operand. A scalar means unknown rank, and -1 an unknown dimension."""
    if shape.rank != 1 or isinstance(shape.shape[0], SymbolicDim):
        return None
    shape = b.to_int32(shape)
    return tuple(
        (dim if dim >= 0 else None) if isinstance(dim, int) else b.maximum(b.index(shape, 0, axis), 0)
        for axis, dim in enumerate(shape.get_elements("element shape"))
    )


def _apply_element_shape(b: Builder, tensors: TensorList, shape: Node) -> TensorList:
    return (
        tensors
        if isinstance(tensors, DenseList)
        else tensor_list.refine_element_shape(tensors, _parse_shape_operand(b, shape))
    )


def _concatenate_elements(b: Builder, tensors: TensorList) -> list[Node]:
    joined, lengths = tensor_list.concatenate(b, tensors)
    return [joined, b.cast(lengths, I64)]


@importer("TensorListReserve")
def reserve(b: Builder, shape: Node, length: Node, *, element_dtype: DType) -> TensorList:
    return UnallocatedList(element_dtype, _to_size(b, length), _parse_shape_operand(b, shape))


@importer("EmptyTensorList")
def empty(b: Builder, shape: Node, capacity: Node, *, element_dtype: DType) -> TensorList:
    return UnallocatedList(element_dtype, 0, _parse_shape_operand(b, shape))


@importer("TensorListFromTensor")
def from_tensor(b: Builder, x: Node, shape: Node) -> TensorList:
    if not x.rank:
        raise DiagnosticError(f"the input must have rank 1 or more; got {x.type}")
    return DenseList(x, None, _parse_shape_operand(b, shape))


@importer("TensorListLength", handles=_LIST)
def length(b: Builder, tensors: TensorList) -> Node:
    return b.to_scalar(tensor_list.get_length(b, tensors))


@importer("TensorListElementShape", handles=_LIST)
def element_shape(b: Builder, tensors: TensorList, *, shape_type: DType) -> Node:
    sizes = tensors.declared
    return b.cast(b.ints(-1) if sizes is None else b.to_vector([-1 if n is None else n for n in sizes]), shape_type)


@importer("TensorListResize", handles=_LIST)
def resize(b: Builder, tensors: TensorList, size: Node) -> TensorList:
    return tensor_list.resize_list(b, tensors, _to_size(b, size))


@importer("TensorListGetItem", handles=_LIST)
def get_item(b: Builder, tensors: TensorList, index: Node, shape: Node) -> Node:
    return tensor_list.read(b, _apply_element_shape(b, tensors, shape), _to_size(b, index))


@importer("TensorListSetItem", handles=_LIST)
def set_item(
    b: Builder, tensors: TensorList, index: Node, item: Node, *, resize_if_index_out_of_bounds: bool = False
) -> TensorList:
    return tensor_list.write(b, tensors, _to_size(b, index), item, grow=resize_if_index_out_of_bounds)


@importer("TensorListPushBack", handles=_LIST)
def push_back(b: Builder, tensors: TensorList, item: Node) -> TensorList:
    return tensor_list.write(b, tensors, tensor_list.get_length(b, tensors), item, grow=True)


@importer("TensorListPopBack", handles=_LIST, outputs=("output_handle", "tensor"))
def pop_back(b: Builder, tensors: TensorList, shape: Node) -> list[Any]:
    last = _to_size(b, b.sub(length(b, tensors), 1))
    return [
        tensor_list.resize_list(b, tensors, last),
        tensor_list.read(b, _apply_element_shape(b, tensors, shape), last),
    ]


@importer("TensorListStack", handles=_LIST)
def stack(b: Builder, tensors: TensorList, shape: Node) -> Node:
    return tensor_list.stack(b, _apply_element_shape(b, tensors, shape))


@importer("TensorListGather", handles=_LIST)
def gather(b: Builder, tensors: TensorList, indices: Node, shape: Node) -> Node:
    return tensor_list.stack(b, tensor_list.gather_items(b, _apply_element_shape(b, tensors, shape), indices))


@importer("TensorListScatter", "TensorListScatterV2")
def scatter(b: Builder, x: Node, indices: Node, shape: Node, size: Node | None = None) -> TensorList:
    blank = UnallocatedList(
        x.dtype, 0 if size is None else _to_size(b, b.maximum(size, 0)), _parse_shape_operand(b, shape)
    )
    return tensor_list.put(b, blank, indices, x, grow=True)


@importer("TensorListScatterIntoExistingList", handles=_LIST)
def scatter_into(b: Builder, tensors: TensorList, x: Node, indices: Node) -> TensorList:
    return tensor_list.put(b, tensors, indices, x, grow=True)


@importer("TensorListConcat", handles=_LIST, outputs=("tensor", "lengths"))
def concat(b: Builder, tensors: TensorList, *, element_shape: Dims = None) -> list[Node]:
    return _concatenate_elements(b, tensor_list.refine_element_shape(tensors, _parse_shape_attribute(element_shape)))


@importer("TensorListConcatV2", handles=_LIST, outputs=("tensor", "lengths"))
def concat_v2(b: Builder, tensors: TensorList, shape: Node, leading_dims: Node) -> list[Node]:
    if leading_dims.shape != (0,):
        raise DiagnosticError(
            f"leading_dims, the lengths of unwritten elements, must be empty; got {leading_dims.type}"
        )
    return _concatenate_elements(b, _apply_element_shape(b, tensors, shape))


@importer("TensorListSplit")
def split(b: Builder, x: Node, shape: Node, lengths: Node) -> TensorList:
    return replace(tensor_list.split(b, x, b.to_int32(lengths)), declared=_parse_shape_operand(b, shape))


@importer("TensorArrayV3", outputs=("handle", "flow"))
def array(b: Builder, size: Node, *, dtype: DType, element_shape: Dims = None, dynamic_size: bool = False) -> list[Any]:
    return [ArrayHandle(dynamic_size), UnallocatedList(dtype, _to_size(b, size), _parse_shape_attribute(element_shape))]


@importer("TensorArraySizeV3", handles={0: ArrayHandle, 1: TensorList})
def array_size(b: Builder, handle: ArrayHandle, flow: TensorList) -> Node:
    return length(b, flow)


@importer("TensorArrayReadV3", handles={0: ArrayHandle, 2: TensorList})
def array_read(b: Builder, handle: ArrayHandle, index: Node, flow: TensorList) -> Node:
    return tensor_list.read(b, flow, _to_size(b, index))


@importer("TensorArrayWriteV3", handles={0: ArrayHandle, 3: TensorList})
def array_write(b: Builder, handle: ArrayHandle, index: Node, item: Node, flow: TensorList) -> TensorList:
    return tensor_list.write(b, flow, _to_size(b, index), item, handle.is_dynamic_size)


@importer("TensorArrayGatherV3", handles={0: ArrayHandle, 2: TensorList})
def array_gather(
    b: Builder, handle: ArrayHandle, indices: Node, flow: TensorList, *, element_shape: Dims = None
) -> Node:
    return tensor_list.stack(
        b,
        tensor_list.gather_items(
            b, tensor_list.refine_element_shape(flow, _parse_shape_attribute(element_shape)), indices
        ),
    )


@importer("TensorArrayScatterV3", handles={0: ArrayHandle, 3: TensorList})
def array_scatter(b: Builder, handle: ArrayHandle, indices: Node, x: Node, flow: TensorList) -> TensorList:
    return tensor_list.put(b, flow, indices, x, handle.is_dynamic_size)


@importer("TensorArrayConcatV3", handles={0: ArrayHandle, 1: TensorList}, outputs=("value", "lengths"))
def array_concat(
    b: Builder, handle: ArrayHandle, flow: TensorList, *, element_shape_except0: Dims = None
) -> list[Node]:
    dims = None if element_shape_except0 is None else (-1, *element_shape_except0)
    return _concatenate_elements(b, tensor_list.refine_element_shape(flow, _parse_shape_attribute(dims)))


@importer("TensorArraySplitV3", handles={0: ArrayHandle, 3: TensorList})
def array_split(b: Builder, handle: ArrayHandle, x: Node, lengths: Node, flow: TensorList) -> TensorList:
    return replace(tensor_list.split(b, x, b.to_int32(lengths)), declared=flow.declared)
