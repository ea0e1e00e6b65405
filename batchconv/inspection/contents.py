"""The contents that a model file declares, whether or not it converts. Only its format's reader is imported."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from batchconv.builder import Context
from batchconv.diagnostics import DiagnosticError
from batchconv.ir.types import get_dtype_name
from batchconv.options import Options
from batchconv.readers import Kind, Source
from batchconv.result import Endpoint, Signature

if TYPE_CHECKING:
    from batchconv.readers.tensorflow.program import Program

UNKNOWN_DTYPE = "?"  # the dtype of a tensor whose type the file does not state
_DEFAULT_SIGNATURE_KEY = "serving_default"


@dataclass(frozen=True)
class Contents:
    signatures: dict[str, Signature]
    operators: dict[str, int]  # TensorFlow ops, Keras layers or TFLite operators, by descending count
    guessed: bool = False  # the file declares no inputs and outputs, so they were inferred
    facts: dict[str, str] = field(default_factory=dict)
    min_runtime: str | None = None  # of a .tflite


def read_contents(source: Source, options: Options) -> Contents:
    if source.kind is Kind.TFLITE:
        return _inspect_tflite(source)
    if source.kind is Kind.KERAS:
        return _inspect_keras(source)
    from batchconv.readers.tensorflow import checkpoint, graphdef

    if source.kind is Kind.SAVED_MODEL:
        return _inspect_saved_model(source, options)
    return _inspect_graph(
        graphdef.load(source) if source.kind is Kind.GRAPHDEF else checkpoint.load(source, Context()), {}, {}
    )


def _count_names(names: Iterable[str]) -> dict[str, int]:
    return dict(sorted(Counter(names).items(), key=lambda pair: (-pair[1], pair[0])))


def _decode_endpoint(name: str, dtype: int, shape: Any) -> Endpoint:
    from batchconv.readers.tensorflow.tensors import decode_dims, decode_dtype

    dims, type = None if shape is None else decode_dims(shape), UNKNOWN_DTYPE
    with suppress(DiagnosticError):
        type = get_dtype_name(decode_dtype(dtype))
    return Endpoint(name, type, None if dims is None else list(dims))


def _inspect_saved_model(source: Source, options: Options) -> Contents:
    from batchconv.readers.tensorflow.saved_model import list_signature_keys, load

    program, meta_graph = load(source, options.tags, Context())
    signatures = {}
    for key in list_signature_keys(meta_graph):
        sides = meta_graph.signature_def[key].inputs, meta_graph.signature_def[key].outputs
        signatures[key] = Signature(
            *([_decode_endpoint(n, s[n].dtype, s[n].tensor_shape) for n in sorted(s)] for s in sides)
        )
    return _inspect_graph(program, signatures, {"tags": ",".join(meta_graph.meta_info_def.tags)})


def _inspect_graph(program: "Program", signatures: dict[str, Signature], facts: dict[str, str]) -> Contents:
    from batchconv.readers.tensorflow.inputs import PLACEHOLDERS
    from batchconv.readers.tensorflow.io_inference import infer_outputs

    facts = {**facts, "GraphDef version": str(program.graph.versions.producer)}
    if signatures:
        return Contents(signatures, _count_names(_list_reachable_ops(program)), facts=facts)
    inputs, outputs = [], []
    for name, node in program.body.nodes.items():
        if node.op in PLACEHOLDERS and "dtype" in node.attr and not name.startswith("save/"):
            inputs.append(
                _decode_endpoint(
                    name, node.attr["dtype"].type, node.attr["shape"].shape if "shape" in node.attr else None
                )
            )
    with suppress(DiagnosticError):  # the trial conversion reports it, with the candidates
        outputs = [Endpoint(name, UNKNOWN_DTYPE, None) for name in infer_outputs(program.body)]
    return Contents(
        {_DEFAULT_SIGNATURE_KEY: Signature(inputs, outputs)}, _count_names(_list_reachable_ops(program)), True, facts
    )


def _list_reachable_ops(program: "Program") -> list[str]:
    """Return the op of each node in the graph and in every reachable function, visiting each function once."""
    nodes, visited = list(program.body.nodes.values()), set[str]()
    for node in nodes:
        functions = [f.name for value in node.attr.values() for f in (value.func, *value.list.func)]
        for name in (node.op, *functions):
            if name in program.library and name not in visited:
                visited.add(name)
                nodes += program.library[name].body.nodes.values()
    return [node.op for node in nodes]


def _inspect_keras(source: Source) -> Contents:
    from batchconv.readers.keras import open_model
    from batchconv.readers.keras.endpoints import get_declared_type, get_refs_by_name

    with open_model(source.path) as (file, model):
        signatures = {}
        if (network := model.network) is not None:
            inputs = []
            for name, ref in get_refs_by_name(network.inputs).items():
                inputs.append(Endpoint(name, UNKNOWN_DTYPE, None))
                with suppress(DiagnosticError):
                    type = get_declared_type(network.calls[ref.key].layer)
                    shape = [dim if isinstance(dim, int) else -1 for dim in type.shape]
                    inputs[-1] = Endpoint(name, get_dtype_name(type.dtype), shape if type.ranked else None)
            signatures[_DEFAULT_SIGNATURE_KEY] = Signature(
                inputs, [Endpoint(name, UNKNOWN_DTYPE, None) for name in get_refs_by_name(network.outputs)]
            )
        layers = [*model.walk()]
        operations = [call.layer for layer in layers if layer.network for call in layer.network.calls.values()]
        kinds = [layer.kind for layer in {*layers[1:], *operations}]
        facts = {"Keras": ".".join(map(str, file.version)), "model": model.kind}
        return Contents(signatures, _count_names(kinds), facts=facts)


def _inspect_tflite(source: Source) -> Contents:
    from ai_edge_litert import schema_py_generated as schema

    from batchconv.readers.tflite import compute_min_runtime
    from batchconv.readers.tflite.file import File, get_enum_names

    file, types = File(source.path), get_enum_names(schema.TensorType)
    signatures = {}
    for key, entry in file.entries.items():
        sides = []
        for side in (entry.inputs, entry.outputs):
            tensors = {name: file.subgraphs[entry.subgraph].tensors[index] for name, index in side.items()}
            sides.append(
                [Endpoint(n, types.get(x.type, UNKNOWN_DTYPE).lower(), list(x.dims)) for n, x in tensors.items()]
            )
        signatures[key] = Signature(*sides)
    operators = _count_names(operator.code.name for subgraph in file.subgraphs for operator in subgraph.operators)
    facts = {"subgraphs": str(len(file.subgraphs))} | ({"metadata": ", ".join(file.metadata)} if file.metadata else {})
    return Contents(signatures, operators, facts=facts, min_runtime=compute_min_runtime(source.path))
