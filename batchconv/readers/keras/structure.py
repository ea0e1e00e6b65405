"""Parses a model config of any Keras version into a tree of layers and the calls that connect them."""

from collections.abc import Iterator
from dataclasses import field
from typing import Any, NamedTuple

import numpy as np

from batchconv.diagnostics import DiagnosticError, Origin
from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.readers.keras.registry import LAYERS, Config, flatten_structure, is_keras_module, map_structure
from gpu_kernels import HostArray

_MAX_CALLS = 100_000
_MODELS = ("Functional", "Model", "Sequential")
# Class names of both a layer and an operation, which an `.h5` file distinguishes only by their settings.
_AMBIGUOUS_CLASSES = (
    "Add",
    "Average",
    "Concatenate",
    "Dot",
    "Maximum",
    "Minimum",
    "Multiply",
    "Reshape",
    "Softmax",
    "Subtract",
)
_CONSTANT = "_CONSTANT_VALUE"

Key = tuple[str, int]  # layer name and call index


@fast_dataclass()
class Ref:
    key: Key
    index: int | None  # None: all the call's results, as one layer of a Sequential passes them to the next


class Invocation(NamedTuple):
    layer: "Layer"
    arguments: list[Any]
    keywords: dict[str, Any]

    def collect_refs(self) -> list[Ref]:
        return [leaf for leaf in flatten_structure([self.arguments, self.keywords]) if isinstance(leaf, Ref)]


class Network(NamedTuple):
    calls: dict[Key, Invocation]
    inputs: Any  # nested refs
    outputs: Any


@fast_dataclass(frozen=False, eq=False)
class Layer:
    kind: str
    name: str
    config: Config
    is_custom: bool = False
    has_module: bool = False  # if not, a custom class with a built-in name is not marked `is_custom`
    is_operation: bool = False  # a function of `keras.ops`, which is a node of the graph but no layer
    identity: object = None  # the shared object ID of a layer that several models use, if recorded
    parts: dict[str, "Layer | list[Layer]"] = field(default_factory=dict)  # sublayers by attribute name
    network: Network | None = None
    weights: dict[str, HostArray] = field(default_factory=dict)
    vocabulary: bytes = b""
    size: int = 1  # the number of layer calls with nested models inlined

    @property
    def origin(self) -> Origin:
        return Origin(self.name, self.kind)

    @property
    def children(self) -> list["Layer"]:
        return flatten_structure(list(self.parts.values()))

    def get_sublayer(self, attribute: str) -> "Layer":
        if not isinstance(inner := self.parts.get(attribute), Layer):
            raise DiagnosticError(f"attribute {attribute!r} of {self.name!r} is not a supported layer")
        return inner

    def walk(self) -> Iterator["Layer"]:
        yield self
        for child in self.children:
            yield from child.walk()


def parse_layer(entry: Config, keras3: bool) -> Layer:
    kind, config = str(entry["class_name"]), entry["config"]
    if isinstance(config, list):  # a Sequential from before Keras 2.2.3
        config = {"layers": config}
    module = entry.get("module") or ""
    layer = Layer(kind, str(entry.get("name") or config.get("name") or kind.lower()), config)
    layer.identity = entry.get("shared_object_id")
    layer.has_module = "module" in entry
    layer.is_custom = layer.has_module and not is_keras_module(module)
    if module:
        layer.is_operation = ".ops" in module and not layer.is_custom
    else:
        is_layer = (
            "trainable" in config
            or kind in (*_MODELS, "InputLayer")
            or (kind in LAYERS and kind not in _AMBIGUOUS_CLASSES)
        )
        layer.is_operation = keras3 and not is_layer
    if layer.is_custom or layer.is_operation:
        return layer
    if kind in _MODELS and "layers" in config:
        layers = [parse_layer(inner, keras3) for inner in config["layers"]]
        layer.parts["layers"] = [inner for inner in layers if not inner.is_operation]
        layer.network = (
            _parse_sequential(entry, config, layers)
            if kind == "Sequential"
            else _parse_functional(config, layers, keras3)
        )
    else:
        layer.config = {key: decode_json_value(value) for key, value in config.items()}
        layer.parts = _parse_sublayers(kind, config, keras3)
    called = [call.layer for call in layer.network.calls.values()] if layer.network else layer.children
    layer.size += sum(inner.size for inner in called)
    if layer.size > _MAX_CALLS:
        raise DiagnosticError(f"with its nested models inlined, {layer.name!r} has more than {_MAX_CALLS:,} layers")
    return layer


def _parse_sublayers(kind: str, config: Config, keras3: bool) -> dict[str, Layer | list[Layer]]:
    if kind == "Bidirectional":
        forward = config["layer"]
        reversed_config = {**forward["config"], "go_backwards": not forward["config"].get("go_backwards")}
        backward = config.get("backward_layer") or {**forward, "config": reversed_config}
        pair = {"forward_layer": parse_layer(forward, keras3), "backward_layer": parse_layer(backward, keras3)}
        for direction in pair.values():
            direction.identity = None  # each direction is a copy of the wrapped layer
        return {**pair}
    if kind in ("TimeDistributed", "SpectralNormalization"):
        return {"layer": parse_layer(config["layer"], keras3)}
    if kind == "RNN":
        return {"cell": parse_layer(config["cell"], keras3)}
    if kind == "StackedRNNCells":
        return {"cells": [parse_layer(cell, keras3) for cell in config["cells"]]}
    if kind == "Pipeline":
        return {"layers": [parse_layer(inner, keras3) for inner in config["layers"]]}
    if isinstance(activation := config.get("activation"), dict) and isinstance(activation.get("config"), dict):
        return {"activation": parse_layer(activation, keras3)}
    return {}


def decode_json_value(value: Any) -> Any:
    """Decode Keras's JSON encoding of tensors, arrays, tuples and slices in `value`."""
    if isinstance(value, list):
        return [decode_json_value(item) for item in value]
    if not isinstance(value, dict):
        return value
    inner = value.get("config")
    match value.get("class_name"), inner:
        case "__keras_tensor__", {"keras_history": [name, call, index]}:
            return Ref((name, call), index)
        case "__tensor__" | "__numpy__", {"value": numbers, "dtype": dtype}:
            return np.array(numbers, np.dtype(str(dtype)))
        case "__tuple__", {"value": items}:
            return decode_json_value(items)
        case "__tuple__", None:
            return decode_json_value(value["items"])
        case "TensorShape", None:
            return value["items"]
        case "__slice__", {"start": start, "stop": stop, "step": step}:
            return slice(*decode_json_value([start, stop, step]))
        case "__ellipsis__", _:
            return ...
        case None, _:
            return {key: decode_json_value(item) for key, item in value.items()}
    return value


def get_declared_shape(layer: Layer) -> Any:
    return layer.config.get("batch_shape", layer.config.get("batch_input_shape"))


def _parse_sequential(entry: Config, config: Config, layers: list[Layer]) -> Network:
    if not layers:
        raise DiagnosticError("a Sequential model has no layers")
    if layers[0].kind != "InputLayer":
        first = layers[0]
        while first.network is not None:
            first = first.network.calls[flatten_structure(first.network.inputs)[0].key].layer
        build_shape = decode_json_value(
            config.get("build_input_shape") or (entry.get("build_config") or {}).get("input_shape")
        )
        shape = get_declared_shape(first) or build_shape
        declared = {"batch_shape": shape, "dtype": first.config.get("dtype") if get_declared_shape(first) else None}
        layers = [Layer("InputLayer", f"{layers[0].name}_input", declared), *layers]
    calls: dict[Key, Invocation] = {}
    previous: list[Ref] = []
    call_indices: dict[str, int] = {}
    for layer in layers:
        call_indices[layer.name] = call_indices.get(layer.name, -1) + 1
        calls[layer.name, call_indices[layer.name]] = Invocation(layer, previous, {})
        previous = [Ref((layer.name, call_indices[layer.name]), None)]
    return Network(calls, Ref((layers[0].name, 0), 0), previous[0])


def _parse_functional(config: Config, layers: list[Layer], keras3: bool) -> Network:
    by_name = {layer.name: layer for layer in layers}
    calls: dict[Key, Invocation] = {}
    counts: dict[str, int] = {}
    for layer, entry in zip(layers, config["layers"]):
        nodes = [{"args": []}] if layer.kind == "InputLayer" else entry["inbound_nodes"]
        counts[layer.name] = len(nodes)
        for call_index, node in enumerate(nodes):
            if isinstance(node, dict) and "args" in node and isinstance(node["args"], list):
                arguments, keywords = decode_json_value(node["args"]), decode_json_value(node.get("kwargs", {}))
            else:
                arguments, keywords = _parse_legacy_call(layer, decode_json_value(node), by_name)
            calls[layer.name, call_index] = Invocation(layer, arguments, keywords)
    inputs, outputs = (
        _parse_legacy_refs(decode_json_value(config[side]), by_name) for side in ("input_layers", "output_layers")
    )

    # Call indices of a nested model start at 0 or at 1, depending on the context. Every call is referenced.
    first_call: dict[str, int] = {}
    if not keras3:
        for ref in [*(ref for call in calls.values() for ref in call.collect_refs()), *flatten_structure(outputs)]:
            name, call_index = ref.key
            if by_name[name].kind in _MODELS:
                first_call[name] = min(call_index, first_call.get(name, call_index))

    def remap_ref(ref: Any) -> Any:
        if not isinstance(ref, Ref):
            return ref
        name, call_index = ref.key
        key = (name, 0 if counts.get(name) == 1 else call_index - first_call.get(name, 0))
        if key not in calls:
            raise DiagnosticError(f"the config refers to call {call_index} of layer {name!r}, which does not exist")
        return Ref(key, ref.index)

    calls = {key: Invocation(call.layer, *map_structure(remap_ref, list(call[1:]))) for key, call in calls.items()}
    if keras3:
        first_call = {layer.name: 1 for layer in layers if layer.kind == "Functional"}
    return Network(calls, map_structure(remap_ref, inputs), map_structure(remap_ref, outputs))


def _parse_legacy_call(layer: Layer, node: Any, layers: dict[str, Layer]) -> tuple[list[Any], dict[str, Any]]:
    """Parse a Keras 2 `node`, whose first argument is stored as lists of [layer, call, result, other arguments]."""
    keywords: dict[str, Any] = {}
    first = _parse_legacy_refs(node, layers, keywords)
    keeps_structure = layer.kind in ("TFOpLambda", "SlicingOpLambda", "InstanceProperty", "InstanceMethod")
    if isinstance(first, list) and len(first) == 1 and not keeps_structure:
        first = first[0]
    return [first], _parse_legacy_refs(keywords, layers)


def _parse_legacy_refs(value: Any, layers: dict[str, Layer], keywords: dict[str, Any] | None = None) -> Any:
    match value:
        case [str(name), int(call), index, *rest] if (name in layers or name == _CONSTANT) and len(rest) < 2:
            if rest and keywords is not None:
                keywords.update(rest[0] or {})
            return index if name == _CONSTANT else Ref((name, call), index)
        case list():
            return [_parse_legacy_refs(item, layers, keywords) for item in value]
        case dict():
            return {key: _parse_legacy_refs(item, layers, keywords) for key, item in value.items()}
    return value
