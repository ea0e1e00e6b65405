"""The result types of ops that have no importer, which are required to write them as custom or Flex operators."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node, TensorType
from batchconv.ir.dims import create_symbolic_shape
from batchconv.ir.types import BOOL, F32, I32, I64, STRING, U8
from batchconv.readers.tensorflow import messages_pb2 as pb
from batchconv.readers.tensorflow.registry import decode_attribute
from batchconv.readers.tensorflow.tensors import decode_dtype

_MAX_RESULTS = 1 << 16
_DTYPES = {"bool": BOOL, "float": F32, "int32": I32, "int64": I64, "string": STRING, "uint8": U8}
_SPARSE = "indices:int64:2 values:string:1 shape:int64:1"
_SPARSE_SET = "result_indices:int64:2 result_values:T:1 result_shape:int64:1"

# TensorFlow ops that occur in serving graphs and have no builtin. Each result is `name:dtype` or `name:dtype:rank`. The
# dtype may be an attribute, with `=default`, and `*attribute` repeats it. The rank "same" is the first operand's shape,
# and "like" is only its rank.
_OPS_BY_RESULT_SPEC = {
    "output:string:same": "AsString DecodeBase64 EncodeBase64 RegexReplace StaticRegexReplace StringLower StringStrip "
    "StringUpper UnicodeTranscode",
    "output:string": "ReduceJoin StringFormat StringJoin Substr UnicodeEncode UnsortedSegmentJoin",
    "output:bool:same": "RegexFullMatch StaticRegexFullMatch",
    "output:int32:same": "StringLength UnicodeScript",
    "output:int64:same": "StringToHashBucket StringToHashBucketFast StringToHashBucketStrong",
    "output:out_type=float:same": "StringToNumber",
    "output:out_type": "DecodeRaw DecodePaddedRaw ParseTensor",
    "ngrams:string:1 ngrams_splits:Tsplits=int64:1": "StringNGrams",
    _SPARSE: "StringSplit StringSplitV2",
    "row_splits:Tsplits=int64:1 char_values:int32:1": "UnicodeDecode",
    "fingerprint:uint8:2": "Fingerprint",
    "image:uint8:3": "DecodeAndCropJpeg DecodeBmp DecodeJpeg",
    "image:uint8:4": "DecodeGif",
    "image:dtype=uint8:3": "DecodePng",
    "image:dtype=uint8": "DecodeImage",
    "contents:string:0": "EncodeJpeg EncodeWav ReadFile",
    "contents:string": "EncodePng",
    "audio:float:2 sample_rate:int32:0": "DecodeWav",
    "sparse_indices:int64*Nsparse:2 sparse_values:sparse_types:1 sparse_shapes:int64*Nsparse:1 dense_values:Tdense": (
        "ParseExample"
    ),
    "sparse_indices:int64*num_sparse:2 sparse_values:sparse_types:1 sparse_shapes:int64*num_sparse:1 "
    "dense_values:Tdense": "ParseSingleExample",
    "sparse_indices:int64*num_sparse:2 sparse_values:sparse_types:1 sparse_shapes:int64*num_sparse:1 "
    "dense_values:Tdense ragged_values:ragged_value_types:1 ragged_row_splits:ragged_split_types:1": "ParseExampleV2",
    "decoded_indices:int64*top_paths:2 decoded_values:int64*top_paths:1 decoded_shape:int64*top_paths:1 "
    "log_probability:T=float:2": "CTCBeamSearchDecoder",
    "output:T:same": "MatrixLogarithm MatrixSquareRoot",
    "output:T=float:same": "DrawBoundingBoxes DrawBoundingBoxesV2",
    "output:T:like": "MatrixSolveLs",
    "y:T:same": "BesselI0 BesselI0e BesselI1 BesselI1e Erfinv Ndtri",
    "z:T": "Betainc Igamma Igammac Polygamma Zeta",
    "q:T:like r:T:like": "Qr",
    "s:T u:T v:T": "Svd",
    "e:T v:T": "SelfAdjointEigV2",
    "lu:T:same p:output_idx_type=int32": "Lu",
    "output:T:4 row_pooling_sequence:int64:1 col_pooling_sequence:int64:1": "FractionalAvgPool FractionalMaxPool",
    "output:float": "EditDistance",
    "glimpse:float:4": "ExtractGlimpse ExtractGlimpseV2",
    "output_indices:int64:2 output_values:out_type:1 output_shape:int64:1": "SparseCross",
    _SPARSE_SET: "DenseToDenseSetOperation DenseToSparseSetOperation SparseToSparseSetOperation",
}
TENSORFLOW_OPS = {op: results for results, ops in _OPS_BY_RESULT_SPEC.items() for op in ops.split()}


class Output(NamedTuple):
    name: str
    types: list[TensorType]


def infer_foreign_outputs(node: pb.NodeDef, operands: list[Node], op_def: pb.OpDef | None) -> list[Output]:
    shapes = decode_attribute(node.attr["_output_shapes"]) if "_output_shapes" in node.attr else ()
    if "_output_types" in node.attr:  # declared explicitly for a converter, so the shapes are reliable
        dtypes = decode_attribute(node.attr["_output_types"])
        shapes = shapes if len(shapes) == len(dtypes) else [None] * len(dtypes)
        types = [
            _apply_declared_dims(TensorType(dtype, (), ranked=False), dims, exact=True)
            for dtype, dims in zip(dtypes, shapes)
        ]
        return [Output("", types)]
    if not (result_spec := TENSORFLOW_OPS.get(node.op, "")) and op_def is None:
        raise DiagnosticError(
            "the dtypes of this op's results are not declared",
            "Convert its SavedModel, or set the node's `_output_types` attribute.",
        )
    outputs = [_parse_output_spec(node, operands, *text.split(":")) for text in result_spec.split()]
    if not result_spec and op_def is not None:
        outputs = _infer_from_op_def(node, op_def)
    if len(shapes) != sum(len(output.types) for output in outputs):
        return outputs
    # Shapes that TensorFlow recorded can be stale, so only their ranks are used.
    remaining: Iterator[tuple[int, ...] | None] = iter(shapes)
    return [
        Output(name, [_apply_declared_dims(t, next(remaining), exact=False) for t in types]) for name, types in outputs
    ]


def _infer_from_op_def(node: pb.NodeDef, op_def: pb.OpDef) -> list[Output]:
    def get_attribute_value(name: str) -> Any:
        defaults = [a.default_value for a in op_def.attr if a.name == name and a.HasField("default_value")]
        if name not in node.attr and not defaults:
            raise DiagnosticError(f"the required attribute {name!r} is missing")
        return decode_attribute(node.attr[name] if name in node.attr else defaults[0])

    outputs = []
    for result in op_def.output_arg:
        if result.type_list_attr:
            dtypes = get_attribute_value(result.type_list_attr)
        else:
            dtype = get_attribute_value(result.type_attr) if result.type_attr else decode_dtype(result.type)
            dtypes = [dtype] * (
                _check_result_count(get_attribute_value(result.number_attr)) if result.number_attr else 1
            )
        outputs.append(Output(result.name, [TensorType(dtype, (), ranked=False) for dtype in dtypes]))
    return outputs


def _check_result_count(result_count: int) -> int:
    if not 0 <= result_count <= _MAX_RESULTS:
        raise DiagnosticError(f"the node declares {result_count} results, and the limit is {_MAX_RESULTS}")
    return result_count


def _apply_declared_dims(type: TensorType, dims: tuple[int, ...] | None, exact: bool) -> TensorType:
    if dims is None or type.ranked:
        return type
    return TensorType(
        type.dtype, tuple(n if exact and n >= 0 else u for n, u in zip(dims, create_symbolic_shape(len(dims))))
    )


def _parse_output_spec(node: pb.NodeDef, operands: list[Node], name: str, kind: str, rank: str = "") -> Output:
    kind, _, repeats = kind.partition("*")
    kind, _, default = kind.partition("=")
    for attribute_name in filter(None, (repeats, "" if kind in _DTYPES or default else kind)):
        if attribute_name not in node.attr:
            raise DiagnosticError(f"the required attribute {attribute_name!r} is missing")
    dtypes = (
        decode_attribute(node.attr[kind]) if kind not in _DTYPES and kind in node.attr else _DTYPES[default or kind]
    )
    dtypes = (
        dtypes
        if isinstance(dtypes, tuple)
        else (dtypes,) * (_check_result_count(node.attr[repeats].i) if repeats else 1)
    )
    if rank.isdecimal():
        return Output(name, [TensorType(dtype, create_symbolic_shape(int(rank))) for dtype in dtypes])
    if not rank or not operands or not operands[0].type.ranked:
        return Output(name, [TensorType(dtype, (), ranked=False) for dtype in dtypes])
    shape = operands[0].shape if rank == "same" else create_symbolic_shape(operands[0].rank)
    return Output(name, [TensorType(dtype, shape) for dtype in dtypes])
