"""Imports layer calls as IR nodes. Continues after an error, so that one run collects all diagnostics."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from batchconv.builder import Builder, Context, Pass
from batchconv.diagnostics import DiagnosticError, MissingOp, Problem
from batchconv.ir import DType, Node
from batchconv.ir.types import BF16, F16, F32, F64, FLOATS
from batchconv.ops.narrowing import Narrow
from batchconv.readers.keras.call import Call
from batchconv.readers.keras.config_keys import find_missing_keys, is_possible_builtin_key
from batchconv.readers.keras.dtype_policies import cast_arguments
from batchconv.readers.keras.files import KerasFile
from batchconv.readers.keras.layers import load_layers
from batchconv.readers.keras.operations import FUNCTION_LAYERS, apply_operation, get_operation_importer
from batchconv.readers.keras.registry import (
    EXPORT_HINT,
    LAYERS,
    LayerKind,
    PolicyCast,
    Tensor,
    create_truncation_error,
    expand_ranks,
    flatten_structure,
    get_policy_dtype,
    map_structure,
    translate_config_errors,
)
from batchconv.readers.keras.state_variables import StateVariables
from batchconv.readers.keras.structure import Key, Layer, Network, Ref, get_declared_shape
from batchconv.readers.keras.weights import BindingErrors

load_layers()

# Settings of any layer that affect only building or training.
_IGNORED_SETTINGS = frozenset(
    {"name", "trainable", "dtype", "autocast", "rng_type", "dynamic", "seed", "lora_rank", "lora_alpha"}
    | {"batch_input_shape", "batch_shape", "input_shape", "input_dim", "input_length"}
)
# Layers whose functions compute in their operands' dtype, so that a float64 policy needs no narrowing.
_FLOAT64_LAYERS = frozenset(
    {"Reshape", "Flatten", "Permute", "RepeatVector", "Concatenate", "Identity", "Dropout", "ActivityRegularization"}
    | {"Add", "Subtract", "Multiply", "Maximum", "Minimum"}
    | {*expand_ranks("ZeroPadding{}", "Cropping{}", "UpSampling{}", "SpatialDropout{}")}
)
_TRAINING_SUFFIXES = ("_initializer", "_regularizer", "_constraint")

Results = dict[Key, list[Tensor] | None]  # None for a call that failed, or depends on one that did


class NestedModelError(Exception):
    """Raised when a nested model has errors whose diagnostics are already recorded."""


class LayerImporter:
    def __init__(self, file: KerasFile, unbound: BindingErrors, context: Context) -> None:
        self.file, self.b = file, Builder(context)
        self.problems: list[Problem] = []
        self.memory = StateVariables(self.b)
        self._unbound = unbound

    def run(self, network: Network, feeds: Mapping[Ref, Tensor], outputs: Iterable[Ref], training: bool) -> Results:
        results: Results = {}
        origin = self.b.origin

        def fetch(ref: Any) -> Any:
            return self.fetch(ref, feeds, results) if isinstance(ref, Ref) else ref

        for key in _sort_calls(network, feeds, outputs):
            layer, arguments, keywords = call = network.calls[key]
            self.b.origin, results[key] = layer.origin, None
            try:
                with translate_config_errors():
                    if all(_get_feed(ref, feeds) or results[ref.key] is not None for ref in call.collect_refs()):
                        results[key] = self.apply(
                            layer, map_structure(fetch, arguments), map_structure(fetch, keywords), training
                        )
                    else:
                        self._check_unreached(layer)
            except DiagnosticError as error:
                self.problems.append(error.to_problem(layer.origin))
            except NestedModelError:
                pass
        self.b.origin = origin
        self.b.remarks.record_applied(Pass.PROPAGATE_ARRAY_DATA_TYPES, "layers typed", len(results))
        return results

    @staticmethod
    def fetch(ref: Ref, feeds: Mapping[Ref, Tensor], results: Results) -> Any:
        if tensor := _get_feed(ref, feeds):
            return tensor
        if (tensors := results[ref.key]) is None:
            raise NestedModelError
        if ref.index is None:
            return tensors if len(tensors) > 1 else tensors[0]
        if not 0 <= ref.index < len(tensors):
            raise DiagnosticError(f"the layer {ref.key[0]!r} has no result {ref.index}")
        return tensors[ref.index]

    def apply(
        self, layer: Layer, arguments: Sequence[Any], keywords: Mapping[str, Any], training: bool
    ) -> list[Tensor]:
        keywords = dict(keywords)
        if (training_argument := keywords.pop("training", None)) is not None:
            if isinstance(training_argument, Tensor):
                raise DiagnosticError("the argument 'training' must be a constant, not a tensor")
            # Before 3.16, Keras 3 recorded each layer's default here, and `predict` overrode it.
            training = bool(training_argument) and not (3, 0) <= self.file.version < (3, 16)
        if layer.network is not None:
            return self._apply_model(layer, layer.network, [*arguments, *keywords.values()], training)
        if layer.is_operation or (layer.kind in FUNCTION_LAYERS and not layer.is_custom):
            return self._apply_operation(layer, arguments, keywords)
        kind = self.get_layer_kind(layer)
        named_arguments = dict(zip(kind.arguments, arguments)) | {
            k: v for k, v in keywords.items() if k in kind.arguments
        }
        for name, value in keywords.items():
            if name == "inputs" and not arguments:
                named_arguments[kind.arguments[0]] = value
            elif name not in named_arguments and name != "mask" and value is not None:
                raise DiagnosticError(f"the argument {name!r} is not supported")
        masks = {name: map_structure(_get_mask, value) for name, value in named_arguments.items()}
        values = {
            name: map_structure(partial(self._to_layer_operand, layer), value)
            for name, value in named_arguments.items()
        }
        first = kind.arguments[0]
        if kind.truncates and self.file.version >= (3, 0):
            for x in flatten_structure(values[first]):
                if x.dtype != F32:
                    raise create_truncation_error(x)
        declared = get_policy_dtype(layer.config.get("dtype"))
        if declared not in FLOATS:
            autocast = self.file.version >= (3, 0) and layer.config.get("autocast", True)
            values = cast_arguments(self.b, kind, values, declared, autocast)
        if kind.floats and (declared in FLOATS or kind.policy_cast is not PolicyCast.ALL):
            values[first] = map_structure(lambda x: self.b.cast(x, F32), values[first])
        # Keras 3 fills in `mask` only for a layer that has one tensor argument.
        tensor_argument_count = sum(
            any(isinstance(leaf, Node) for leaf in flatten_structure(value)) for value in values.values()
        )
        explicit_mask = map_structure(self._to_operand, keywords.get("mask", named_arguments.get("mask")))
        if (
            "mask" in kind.arguments
            and explicit_mask is None
            and (tensor_argument_count == 1 or self.file.version < (3, 0))
        ):
            values["mask"] = masks[first]
        if explicit_mask is not None:
            masks[first] = explicit_mask
        result = kind.function(
            Call(self, layer, training, masks, named_arguments), **values, **self.parse_settings(layer, kind)
        )
        source = named_arguments[first]
        unchanged = isinstance(source, Tensor) and result is source.node and declared == (source.declared or F32)
        if unchanged and kind.keeps_mask and not explicit_mask:
            return [source]  # the same object, so clearing its mask affects both
        output_mask = flatten_structure(masks[first])[0] if kind.keeps_mask else None
        return [
            self._annotate_declared_dtype(
                item if isinstance(item, Tensor) else Tensor(item, None if index else output_mask), declared
            )
            for index, item in enumerate(flatten_structure(result))
        ]

    def get_layer_kind(self, layer: Layer) -> LayerKind:
        if layer.kind == "InputLayer":
            raise DiagnosticError("the outputs depend on this input, which is not among the selected inputs")
        if layer.kind == "Lambda":
            raise DiagnosticError("a Lambda layer contains Python code, which batchconv never runs", EXPORT_HINT)
        if layer.is_custom:
            raise MissingOp(f"{layer.kind} is a custom layer, whose code is not in the file", EXPORT_HINT)
        if layer.kind in ("TextVectorization", "StringLookup", "Hashing", "HashedCrossing"):
            raise DiagnosticError(
                "LiteRT has no kernels for splitting or hashing strings", "Feed its result, with --inputs."
            )
        if layer.kind not in LAYERS:
            raise MissingOp(f"{layer.kind} is a custom layer or an unsupported built-in", EXPORT_HINT)
        if layer in self._unbound:
            get_policy_dtype(layer.config.get("dtype"))  # quantization is the likely cause
            raise self._unbound[layer]
        return LAYERS[layer.kind]

    def parse_settings(self, layer: Layer, kind: LayerKind) -> dict[str, Any]:
        version, missing = self.file.version, set(kind.required - layer.config.keys())
        if not layer.has_module:
            missing |= find_missing_keys(layer.kind, layer.config, version)
        if missing:
            reason = f"the config lacks the setting {min(missing)!r}, so this {layer.kind} is a custom layer"
            raise DiagnosticError(f"{reason}, whose code is not in the file", EXPORT_HINT)
        for key, value in layer.config.items():
            if (
                key in kind.settings
                or key in kind.ignores
                or key in _IGNORED_SETTINGS
                or key.endswith(_TRAINING_SUFFIXES)
            ):
                continue
            if not (layer.has_module or is_possible_builtin_key(layer.kind, key, version)):
                reason = f"the built-in {layer.kind} has no setting {key}={value!r}, so this is a custom layer"
                raise DiagnosticError(f"{reason}, whose code is not in the file", EXPORT_HINT)
            if value is not None and value is not False:
                raise DiagnosticError(f"the setting {key}={value!r} is not supported", EXPORT_HINT)
        return {key: kind.coerce_setting(key, value) for key, value in layer.config.items() if key in kind.settings}

    def _check_unreached(self, layer: Layer) -> None:
        """Record the diagnostics for `layer` and its sublayers that need no operands."""
        for inner in layer.walk():
            try:
                if inner.is_operation or inner.kind in FUNCTION_LAYERS:
                    get_operation_importer(inner)
                elif inner.network is None and inner.kind != "InputLayer" and inner not in self._unbound:
                    self.parse_settings(inner, self.get_layer_kind(inner))
            except DiagnosticError as error:
                self.problems.append(error.to_problem(inner.origin))

    def _apply_model(self, model: Layer, network: Network, arguments: list[Any], training: bool) -> list[Tensor]:
        if model in self._unbound:
            count = len(self.problems)
            self._check_unreached(model)  # a custom layer inside is the likely cause
            raise NestedModelError if len(self.problems) > count else self._unbound[model]
        refs, (first, *rest) = flatten_structure(network.inputs), arguments
        if isinstance(first, dict) and not isinstance(network.inputs, dict):
            first = [first[ref.key[0]] for ref in refs]
        if len(tensors := flatten_structure(first)) != len(refs):
            raise DiagnosticError(f"the nested model has {len(refs)} inputs, but is called with {len(tensors)}")
        for position, mask in enumerate(flatten_structure(rest[:1])):
            if mask is not None:
                tensors[position] = replace(tensors[position], mask=mask.node)
        feeds = {ref: self._adapt_to_input(x, network.calls[ref.key].layer) for ref, x in zip(refs, tensors)}
        results = self.run(network, feeds, flatten_structure(network.outputs), training)
        return flatten_structure([self.fetch(ref, feeds, results) for ref in flatten_structure(network.outputs)])

    def _adapt_to_input(self, tensor: Tensor, declaration: Layer) -> Tensor:
        """Cast `tensor` to the dtype of the input `declaration` and add or drop a last axis of length 1, as Keras
        does.
        """
        x, shape = tensor.node, get_declared_shape(declaration)
        if shape is not None and x.rank == len(shape) + 1 and x.shape[-1] == 1:
            x = self.b.squeeze(x, -1)
        elif shape is not None and x.rank == len(shape) - 1 and shape[-1] == 1:
            x = self.b.expand_dims(x, -1)
        if policy := declaration.config.get("dtype"):
            x = self.b.cast(x, F32 if (dtype := get_policy_dtype(policy)) in (F16, BF16) else dtype)
        return replace(tensor, node=x)

    def _apply_operation(self, layer: Layer, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Tensor]:
        operands = [leaf for leaf in flatten_structure([list(arguments), dict(keywords)]) if isinstance(leaf, Tensor)]
        declared = next((x.declared or x.node.dtype for x in operands if x.node.dtype in FLOATS), F32)
        if declared == F64 or keywords.get("dtype") or (layer.is_operation and layer.config.get("dtype")):
            declared = F32
        values = map_structure(partial(self._to_operand, keeps_float64=True), [list(arguments), dict(keywords)])
        results = apply_operation(Call(self, layer), *values)
        return [self._annotate_declared_dtype(Tensor(node), declared) for node in results]

    def _to_operand(self, value: Any, keeps_float64: bool = False) -> Any:
        """Unwrap `value`, casting floats to float32, the dtype of LiteRT's kernels, unless `keeps_float64` applies."""
        if isinstance(value, np.ndarray):
            value = Tensor(self.b.const(value))
        if not isinstance(value, Tensor):
            return value
        if keeps_float64 and (value.declared or value.node.dtype) == F64:
            return self.b.cast(value.node, F64)
        return self.b.cast(value.node, F32) if value.node.dtype in FLOATS else value.node

    def _to_layer_operand(self, layer: Layer, value: Any) -> Any:
        """Keras casts floats to the layer's dtype. Any other loss of float64 precision is marked for the analysis."""
        x, dtype = self._to_operand(value, keeps_float64=True), get_policy_dtype(layer.config.get("dtype"))
        if not isinstance(x, Node) or x.dtype not in FLOATS:
            return x
        if layer.kind == "Embedding" or (dtype == F64 and layer.kind in _FLOAT64_LAYERS):
            return self.b.cast(x, F64) if dtype == F64 else x
        is_autocast = dtype in (F16, BF16, F32) and layer.kind != "Discretization"
        return self.b.emit(Narrow(F32), x) if x.dtype == F64 and not is_autocast else self.b.cast(x, F32)

    def _annotate_declared_dtype(self, tensor: Tensor, dtype: DType) -> Tensor:
        if tensor.node.dtype != F32 or dtype == F32 or dtype not in FLOATS:
            return tensor
        self.b.remarks.warn(f"Layers that compute in {dtype.name} in Keras compute in float32 here.")
        node = self.b.emit(Narrow(F32), tensor.node) if dtype == F64 else tensor.node
        return replace(tensor, node=node, declared=dtype)


def _get_mask(value: Any) -> Node | None:
    return value.mask if isinstance(value, Tensor) else None


def _get_feed(ref: Ref, feeds: Mapping[Ref, Tensor]) -> Tensor | None:
    return feeds.get(Ref(ref.key, ref.index or 0))


def _sort_calls(network: Network, feeds: Mapping[Ref, Tensor], outputs: Iterable[Ref]) -> list[Key]:
    """Return the calls that `outputs` depends on, in Keras's order: by descending depth from the outputs."""
    finished: dict[Key, None] = {}
    visited: set[Key] = set()
    stack = [(ref.key, False) for ref in reversed(list(outputs)) if not _get_feed(ref, feeds)]
    while stack:
        key, ready = stack.pop()
        if ready:
            finished[key] = None
        elif key not in finished:
            if key in visited:
                raise DiagnosticError(f"the layer {key[0]!r} depends on itself")
            visited.add(key)
            stack.append((key, True))
            stack += [
                (ref.key, False) for ref in reversed(network.calls[key].collect_refs()) if not _get_feed(ref, feeds)
            ]
    depths = dict.fromkeys(finished, 0)
    for key in reversed(finished):
        for ref in network.calls[key].collect_refs():
            depths[ref.key] = max(depths.get(ref.key, 0), depths[key] + 1)
    return sorted((key for key in network.calls if key in finished), key=lambda key: -depths[key])
