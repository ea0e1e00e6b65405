"""Resolves a Keras model's inputs and outputs: the declared ones, or the results of any top-level layers."""

from typing import Any

from batchconv.builder import Context
from batchconv.diagnostics import ConversionError, DiagnosticError, Origin, Problem, suggest_close_match
from batchconv.ir import Graph, Node, TensorType
from batchconv.ir.types import F32
from batchconv.options import Options
from batchconv.readers.interface import InputShapeResolver, normalize_tensor_name, parse_shape
from batchconv.readers.keras.files import KerasFile
from batchconv.readers.keras.model_importer import LayerImporter
from batchconv.readers.keras.registry import Tensor, flatten_structure, get_policy_dtype
from batchconv.readers.keras.structure import Layer, Network, Ref, get_declared_shape
from batchconv.readers.keras.weights import BindingErrors


def read_graph(network: Network, file: KerasFile, unbound: BindingErrors, options: Options, context: Context) -> Graph:
    model_inputs, model_outputs = get_refs_by_name(network.inputs), get_refs_by_name(network.outputs)
    inputs = _select_refs(options.inputs, model_inputs, network, "input")
    outputs = _select_refs(options.outputs, model_outputs, network, "output")
    walker, shapes = LayerImporter(file, unbound, context), InputShapeResolver(options, context)
    feeds: dict[Ref, Tensor] = {}
    for name, ref in inputs.items():
        walker.b.origin = Origin(name, "input")
        try:
            if (layer := network.calls[ref.key].layer).kind == "InputLayer":
                declared = get_declared_type(layer)
            else:
                declared = _infer_intermediate_type(ref, network, LayerImporter(file, unbound, Context()))
            if not (resolved := shapes.resolve([name, ref.key[0]], declared)).ranked:
                raise DiagnosticError("the file does not record the input's shape", "Specify it with --input-shape.")
            feeds[Ref(ref.key, ref.index or 0)] = Tensor(walker.b.input(resolved))
        except DiagnosticError as error:
            walker.problems.append(error.to_problem(walker.b.origin))
    if problems := walker.problems or shapes.report_unused():
        raise ConversionError(problems)
    results = walker.run(network, feeds, outputs.values(), training=False)
    if walker.problems:
        raise ConversionError(walker.problems)
    nodes: dict[str, Node] = {}
    for name, ref in outputs.items():
        for tensor in flatten_structure(walker.fetch(ref, feeds, results)):
            walker.b.origin = Origin(name, "output")
            nodes[_make_unique_name(name, nodes)] = walker.b.cast(tensor.node, tensor.declared or tensor.node.dtype)
    input_nodes = {name: feeds[Ref(ref.key, ref.index or 0)].node for name, ref in inputs.items()}
    return walker.memory.attach_to_graph(Graph(input_nodes, nodes))


def get_refs_by_name(structure: Any) -> dict[str, Ref]:
    """Name each tensor in `structure` by its dictionary key, or else by its layer."""
    if isinstance(structure, dict) and all(isinstance(ref, Ref) for ref in structure.values()):
        return dict(sorted(structure.items()))
    refs: dict[str, Ref] = {}
    for ref in flatten_structure(structure):
        refs[_make_unique_name(ref.key[0], refs)] = ref
    return refs


def _make_unique_name(name: str, used_names: dict[str, Any]) -> str:
    return next(
        candidate
        for suffix in range(len(used_names) + 1)
        if (candidate := f"{name}_{suffix}" if suffix else name) not in used_names
    )


def _select_refs(names: Any, model_refs: dict[str, Ref], network: Network, role: str) -> dict[str, Ref]:
    if names is None:
        return model_refs
    selected: dict[str, Ref] = {}
    problems = []
    for name in names:
        layer, colon, index = name.rpartition(":")
        if not (colon and index.isdecimal()):
            layer, index = name, "0"
        origin = Origin(name, role)
        if normalize_tensor_name(name) in model_refs:
            selected[name] = model_refs[normalize_tensor_name(name)]
        elif (layer, 0) not in network.calls:
            candidates = [*model_refs, *(key[0] for key in network.calls)]
            problems.append(Problem(origin, "the model has no such layer", suggest_close_match(layer, candidates)))
        elif (layer, 1) in network.calls:
            problems.append(Problem(origin, f"layer {layer!r} is called more than once, so the name is ambiguous"))
        else:
            selected[name] = Ref((layer, 0), int(index))
    if not problems and (
        not selected or len(selected) < len(names) or (role == "input" and len(set(selected.values())) < len(selected))
    ):
        problems.append(
            Problem(
                Origin(f"{role}s", "option"), f"{role}s must name one or more tensors, each once; got {list(names)}"
            )
        )
    if problems:
        raise ConversionError(problems)
    return selected


def get_declared_type(layer: Layer) -> TensorType:
    if layer.config.get("sparse") or layer.config.get("ragged"):
        raise DiagnosticError("LiteRT has no sparse or ragged inputs")
    shape = get_declared_shape(layer)
    return TensorType(get_policy_dtype(layer.config.get("dtype")), parse_shape(shape or ()), ranked=shape is not None)


def _infer_intermediate_type(ref: Ref, network: Network, probe: LayerImporter) -> TensorType:
    """Infer the type of the intermediate tensor `ref`. Return unranked float32 if its producers cannot be imported."""
    types = {
        input_ref: get_declared_type(network.calls[input_ref.key].layer)
        for input_ref in flatten_structure(network.inputs)
    }
    feeds = {input_ref: Tensor(probe.b.input(type)) for input_ref, type in types.items() if type.ranked}
    results = probe.run(network, feeds, [ref], training=False)
    if results[ref.key] is None:
        return TensorType(F32, (), ranked=False)
    tensor = flatten_structure(probe.fetch(ref, feeds, results))[0]
    if tensor.mask is not None:
        raise DiagnosticError(
            "the tensor has a mask, which a model input cannot have",
            "Select an input before the layer that creates the mask.",
        )
    return TensorType(tensor.declared or tensor.node.dtype, tensor.node.shape)
