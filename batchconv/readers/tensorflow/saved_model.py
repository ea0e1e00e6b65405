"""SavedModels of TF1 and TF2."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from google.protobuf.message import DecodeError

from batchconv.builder import Context
from batchconv.diagnostics import ConversionError, DiagnosticError, Origin, Problem, format_names, suggest_close_match
from batchconv.ir import Model
from batchconv.options import Options
from batchconv.readers.interface import normalize_tensor_name
from batchconv.readers.kinds import Source
from batchconv.readers.tensorflow import messages_pb2 as pb
from batchconv.readers.tensorflow.checkpoint import create_checkpoint_program
from batchconv.readers.tensorflow.endpoints import Endpoints, import_model, read_by_names
from batchconv.readers.tensorflow.program import Program
from batchconv.readers.tensorflow.tensors import decode_tensors
from batchconv.readers.tensorflow.wire import ProtoFile
from gpu_kernels import HostArray

_INIT_SIGNATURE = "__saved_model_init_op"


def load(source: Source, tags: Sequence[str] | None, context: Context) -> tuple[Program, pb.MetaGraphDef]:
    file = ProtoFile(source.path)
    graphs = {frozenset(graph.meta_info_def.tags): graph for graph in file.parse(pb.SavedModel).meta_graphs}
    if not graphs:
        raise DiagnosticError("the file contains no TensorFlow graph")
    selected_tags = frozenset(tags) if tags else next(iter(graphs)) if len(graphs) == 1 else frozenset({"serve"})
    if selected_tags not in graphs:
        available_tags = format_names([",".join(sorted(key)) for key in graphs])
        raise DiagnosticError(
            f"the SavedModel has no graph tagged {','.join(sorted(selected_tags))}",
            f"Choose with --tags from: {available_tags}.",
        )
    meta_graph, directory = graphs[selected_tags], source.path.parent
    program = create_checkpoint_program(meta_graph, file, directory, directory / "variables" / "variables", context)
    program.init_ops, program.assets = _get_init_ops(meta_graph), _get_assets(meta_graph)
    return program, meta_graph


def _get_init_ops(meta_graph: pb.MetaGraphDef) -> list[str]:
    if _INIT_SIGNATURE in meta_graph.signature_def:
        return [info.name for info in meta_graph.signature_def[_INIT_SIGNATURE].outputs.values()]
    keys = [key for key in ("saved_model_main_op", "legacy_init_op") if key in meta_graph.collection_def]
    return list(meta_graph.collection_def[keys[0]].node_list.value) if keys else []


def _get_assets(meta_graph: pb.MetaGraphDef) -> dict[str, str]:
    assets = list(meta_graph.asset_file_def)
    if not assets and "saved_model_assets" in meta_graph.collection_def:
        try:
            packed = meta_graph.collection_def["saved_model_assets"].any_list.value
            assets = [pb.MetaGraphDef.AssetFile.FromString(entry.value) for entry in packed]
        except DecodeError as error:
            raise DiagnosticError("the SavedModel's asset list is damaged") from error
    return {asset.tensor_info.name: f"assets/{asset.filename}" for asset in assets}


def list_signature_keys(meta_graph: pb.MetaGraphDef) -> list[str]:
    """Return the callable signature keys.

    The default is first, since an application that ignores signatures runs subgraph 0.
    """
    keys = [key for key in meta_graph.signature_def if not key.startswith("__saved_model_")]
    return sorted(keys, key=lambda key: (key != "serving_default", key))


def read(source: Source, options: Options, context: Context) -> Model:
    program, meta_graph = load(source, options.tags, context)
    available_keys = list_signature_keys(meta_graph)
    keys = list(options.signatures or available_keys)
    if unknown := [key for key in keys if key not in available_keys]:
        raise ConversionError(
            Problem(Origin(k, "signature"), "the model has no such signature", suggest_close_match(k, available_keys))
            for k in unknown
        )
    selects_subgraph = options.inputs is not None or options.outputs is not None
    if not keys and (options.outputs is None and meta_graph.HasField("object_graph_def")):
        raise DiagnosticError(
            "the SavedModel has no signature", "Save it with `signatures=`, or with Keras's `model.export`."
        )
    if selects_subgraph and options.signatures and len(keys) > 1:
        raise DiagnosticError("inputs and outputs can be chosen for only one signature at a time")
    if not keys:
        return read_by_names(program, options, context)
    signatures = {
        key: _resolve_endpoints(program, meta_graph.signature_def[key], context)
        for key in keys[: 1 if selects_subgraph else None]
    }
    # A name that is in no signature is treated as a tensor of the graph, and rejected if there is none.
    input_names = {name for key in signatures for name in meta_graph.signature_def[key].inputs}
    for key, endpoints in signatures.items():
        other_signature_inputs = input_names - meta_graph.signature_def[key].inputs.keys()
        constants = {name: pair for name, pair in endpoints.constants.items() if name not in other_signature_inputs}
        states = {name: pair for name, pair in endpoints.states.items() if name not in other_signature_inputs}
        signatures[key] = replace(endpoints, constants=constants, states=states)
    return import_model(program, signatures, context)


def _resolve_endpoints(program: Program, signature: pb.SignatureDef, context: Context) -> Endpoints:
    """Resolve the names in the options, each of which is a key of `signature` or a tensor of the graph."""
    options, defaults = context.options, _decode_defaults(program, signature, context)
    resolve_input, resolve_output = (
        partial(_resolve_tensor_name, role, tensor_infos)
        for role, tensor_infos in (("input", signature.inputs), ("output", signature.outputs))
    )
    constants = {name: (resolve_input(name), value) for name, value in (options.constants or {}).items()}
    states = {
        name: (resolve_input(name), resolve_output(source)) for name, source in (options.rnn_states or {}).items()
    }
    fixed = {normalize_tensor_name(tensor) for tensor, _ in (*constants.values(), *states.values())}
    inputs = {
        name: resolve_input(name) for name in (sorted(signature.inputs) if options.inputs is None else options.inputs)
    }
    if options.inputs is None:
        inputs = {name: tensor for name, tensor in inputs.items() if normalize_tensor_name(tensor) not in fixed}
    fixed.update(map(normalize_tensor_name, inputs.values()))
    for name, value in defaults.items():
        if normalize_tensor_name(resolve_input(name)) not in fixed:
            constants[name] = resolve_input(name), value
        elif name in inputs:
            context.remarks.warn(f"TFLite has no default values, so {name!r} must be fed, or fixed with --constant.")
    outputs = {name: resolve_output(name) for name in options.outputs or sorted(signature.outputs)}
    candidate_names = [*signature.inputs, *signature.outputs, *(info.name for info in signature.outputs.values())]
    return Endpoints(inputs, outputs, constants, states, defaults, sorted(candidate_names))


def _resolve_tensor_name(role: str, declared: Mapping[str, pb.TensorInfo], name: str) -> str:
    if name in declared and not declared[name].name:
        raise ConversionError([Problem(Origin(name, role), "TFLite does not support a sparse or ragged tensor")])
    return declared[name].name if name in declared else name


def _decode_defaults(program: Program, signature: pb.SignatureDef, context: Context) -> dict[str, HostArray]:
    names = [name for name in sorted(signature.defaults) if name in signature.inputs]
    arrays = decode_tensors([signature.defaults[name] for name in names], program.file, context) if names else []
    return {name: array for name, array in zip(names, arrays) if not isinstance(array, DiagnosticError)}
