"""Inferring the type of a tensor that becomes an input: a placeholder or an intermediate tensor."""

import contextlib
from collections.abc import Mapping
from typing import Any

from batchconv.builder import Context
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node, TensorType
from batchconv.ir.types import BOOL, F32, I32, I64
from batchconv.readers.tensorflow import messages_pb2 as pb
from batchconv.readers.tensorflow.body import Body, Ref
from batchconv.readers.tensorflow.foreign_outputs import TENSORFLOW_OPS, Output, infer_foreign_outputs
from batchconv.readers.tensorflow.graph_importer import GraphImporter
from batchconv.readers.tensorflow.program import Program
from batchconv.readers.tensorflow.registry import OUTPUT_NAMES, get_attribute, is_known
from batchconv.readers.tensorflow.resources import Resources
from batchconv.readers.tensorflow.tensors import create_tensor_type, decode_dims, decode_dtype

PLACEHOLDERS = ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault")
_SCALAR_SHAPE_MIN_VERSION = 22  # the GraphDef version from which `shape {}` means a scalar, not an unknown shape

# Ops that have importers, and whose result type no attribute states.
_FIXED_TYPES = {
    **dict.fromkeys(("Mfcc", "AudioSpectrogram", "ResizeBilinear", "ResizeBicubic", "ResizeArea"), F32),
    **dict.fromkeys(("CropAndResize", "Dequantize"), F32),
    **dict.fromkeys(("Where", "ArgMax", "ArgMin"), I64),
    **dict.fromkeys(("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"), BOOL),
    **dict.fromkeys(("Shape", "Size", "Rank"), I32),
}


def infer_input_type(
    program: Program, body: Body, ref: Ref, bindings: Mapping[Ref, Any], context: Context
) -> tuple[TensorType, Node | None]:
    """Return the type of `ref` and its value when not fed. For an intermediate tensor, its ancestors determine both."""
    if (node := body.nodes.get(ref[0])) is None:
        raise DiagnosticError(f"the graph has no node {ref[0]!r}")
    if node.op in PLACEHOLDERS and ref[2]:
        raise DiagnosticError(f"a placeholder has no output {ref[2]}")
    if node.op in PLACEHOLDERS[:2]:
        return _get_placeholder_type(node, program.graph), None
    graph_importer = GraphImporter(program, Context(context.options, context.device), Resources(program))
    fed = {
        source: graph_importer.b.input(type)
        for source, type in _collect_source_types(program, body, ref, bindings).items()
    }
    value = graph_importer.read(graph_importer.run(body, {**fed, **bindings}, [ref])[0])
    probed = value if isinstance(value, Node) else None
    if node.op in PLACEHOLDERS:
        return _get_placeholder_type(node, program.graph), probed
    if probed is None:
        return _infer_type_from_attributes(program, node, ref), None
    dims = [dim if isinstance(dim, int) else -1 for dim in probed.shape]
    return create_tensor_type(probed.dtype, dims if probed.type.ranked else None), probed


def _collect_source_types(program: Program, body: Body, ref: Ref, bindings: Mapping[Ref, Any]) -> dict[Ref, TensorType]:
    """Return the types of the placeholders among the ancestors of `ref`, and of the declared results of unknown ops."""
    sources = {}
    for statement in body.sort_topologically([ref[0]], bindings):
        if statement.origin.op in PLACEHOLDERS[:2]:
            sources[statement.origin.name, "", 0] = _get_placeholder_type(statement.definition, program.graph)
        for operand in statement.operands:
            node = body.nodes.get(operand[0])
            if node and not is_known(node.op) and node.op not in program.library:
                with contextlib.suppress(DiagnosticError):
                    sources[operand] = _infer_type_from_attributes(program, node, operand)
    return sources


def _get_placeholder_type(node: pb.NodeDef, graph: pb.GraphDef) -> TensorType:
    dims = decode_dims(node.attr["shape"].shape) if "shape" in node.attr else None
    if dims == () and graph.versions.producer < _SCALAR_SHAPE_MIN_VERSION and node.op == "Placeholder":
        dims = None
    return create_tensor_type(decode_dtype(node.attr["dtype"].type), dims)


def _infer_type_from_attributes(program: Program, node: pb.NodeDef, ref: Ref) -> TensorType:
    """Return the type of `ref` from the attributes of its producer `node`, which cannot be converted."""
    attributes, index = node.attr, ref[2]
    for key in ("output_types", "component_types", "dtypes", "Tout", "OUT_TYPE", "T"):
        if key in attributes and index < len(type_list := attributes[key].list.type):
            shapes = attributes["output_shapes"].list.shape if "output_shapes" in attributes else ()
            dims = decode_dims(shapes[index]) if index < len(shapes) else _get_recorded_dims(node, index)
            return create_tensor_type(decode_dtype(type_list[index]), dims)
    if node.op in TENSORFLOW_OPS or (not is_known(node.op) and program.find_op_def(node.op)):
        outputs = [
            _apply_dense_shapes(node, output)
            for output in infer_foreign_outputs(node, [], program.find_op_def(node.op))
        ]
        types = [type for output in outputs if ref[1] in ("", output.name) for type in output.types]
    else:
        keys = ("DstT", "out_type", "output_type", "Tout", "Tparams", "dtype", "element_dtype")
        declared_dtypes = [
            decode_dtype(attributes[key].type) for key in keys if key in attributes and attributes[key].type
        ]
        dtypes = [*declared_dtypes, *([_FIXED_TYPES[node.op]] if node.op in _FIXED_TYPES else [])][:1]
        if not dtypes and "T" in attributes and attributes["T"].type and len(OUTPUT_NAMES.get(node.op, ())) < 2:
            dtypes = [decode_dtype(attributes["T"].type)] * (index + 1)
        types = [create_tensor_type(dtype, _get_recorded_dims(node, index)) for dtype in dtypes]
    if index >= len(types):
        raise DiagnosticError(
            f"the dtype of this {node.op} is not known", "Use a consumer's output in --inputs instead."
        )
    return types[index]


def _get_recorded_dims(node: pb.NodeDef, index: int) -> tuple[int, ...] | None:
    """Return only the rank that `_output_shapes` records, since its sizes become stale when a graph is resized."""
    shapes = node.attr["_output_shapes"].list.shape if "_output_shapes" in node.attr else ()
    dims = decode_dims(shapes[index]) if index < len(shapes) else None
    return (-1,) * len(dims) if dims else None


def _apply_dense_shapes(node: pb.NodeDef, output: Output) -> Output:
    """Apply the `dense_shapes` attribute of the `tf.Example` parser `node` to its `dense_values` output."""
    if output.name != "dense_values":
        return output
    batch = () if node.op == "ParseSingleExample" else (-1,)
    shapes = [None if dims is None else batch + dims for dims in get_attribute(node, "dense_shapes", ())]
    return output._replace(types=[create_tensor_type(type.dtype, dims) for type, dims in zip(output.types, shapes)])
