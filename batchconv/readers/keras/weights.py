"""Binds stored weights to layers by Keras's variable order, because neither container names them reliably."""

import re
from collections import Counter, defaultdict

from batchconv.diagnostics import DiagnosticError
from batchconv.readers.keras.files import KerasFile
from batchconv.readers.keras.hdf5 import Hdf5
from batchconv.readers.keras.registry import LAYERS
from batchconv.readers.keras.structure import Layer

_STATISTICS = frozenset({"mean", "variance", "count", "vector_u"})
_STATISTIC_PREFIXES = ("moving_", "renorm_")
_DISTINCT_ROLES = frozenset({"bias", "gamma", "beta", "moving_mean", "moving_variance", "recurrent_kernel"})
# The attribute names of a model's layer list in different Keras versions.
_LAYER_LISTS = ("layer_checkpoint_dependencies", "self_tracked_trackables", "pipeline_layers")

Slot = tuple[Layer, str]
BindingErrors = dict[Layer, DiagnosticError]


def bind_weights(model: Layer, file: KerasFile) -> BindingErrors:
    """Populate `weights` of every layer in `model`. Return the error for each layer that could not be bound."""
    if file.is_archive:
        archive = _ArchiveBinder(file)
        archive.bind(model, "")
        return archive.unbound
    stored = (
        file.weights.read_list_attribute("model_weights", "layer_names")
        if "model_weights" in file.weights.paths
        else []
    )
    unbound: BindingErrors = {}
    stored_names = set(stored)
    for layer in model.children:
        group = f"model_weights/{layer.name}"
        names = file.weights.read_list_attribute(group, "weight_names") if layer.name in stored_names else []
        if error := _bind_flat(layer, group, names, file):
            unbound |= {inner: error for inner in layer.walk() if inner is layer or _get_weight_names(inner)}
    return unbound


def _get_weight_names(layer: Layer) -> list[str]:
    is_builtin = layer.kind in LAYERS and not layer.is_custom and not layer.is_operation
    return list(LAYERS[layer.kind].weights(layer.config)) if is_builtin else []


def _create_count_error(expected_count: int, actual_count: int) -> DiagnosticError:
    return DiagnosticError(
        f"the layer config requires {expected_count} weights, but the file contains {actual_count}",
        "If a custom layer has the name of a built-in one, convert the model's SavedModel instead.",
    )


def _bind_flat(layer: Layer, group: str, names: list[str], file: KerasFile) -> DiagnosticError | None:
    """Bind the weights of a top-level `layer` in an `.h5` file, which lists all trainable weights first."""
    trainable, non_trainable = _collect_slots(layer, file.version >= (3, 0))
    slots = trainable + non_trainable
    originals: dict[Layer, Layer] = {}
    if len(slots) > len(names):  # a layer that several inner models share is stored once
        first_by_config: dict[tuple[str, str], Layer] = {}
        originals = {
            inner: first_by_config.setdefault((inner.name, repr(inner.config)), inner) for inner in layer.walk()
        }
        slots = [(inner, name) for inner, name in slots if originals[inner] is inner]
    if len(slots) != len(names):
        return _create_count_error(len(trainable + non_trainable), len(names))
    for (inner, name), stored in zip(slots, names):
        role, stored_role = _get_role(name), re.sub(r"(_\d+)?(:\d+)?$", "", _get_role(stored))
        if role != stored_role and stored_role in _DISTINCT_ROLES:
            return DiagnosticError(f"expected the {role} of {inner.name!r}, but the file has {stored!r} at that index")
        inner.weights[name] = file.weights.read_array(f"{group}/{stored}")
    for inner, first in originals.items():
        inner.weights = first.weights
    return None


def _get_role(name: str) -> str:
    return name.rpartition("/")[2]


def _is_statistic(name: str) -> bool:
    return name in _STATISTICS or name.startswith(_STATISTIC_PREFIXES)


def _collect_slots(layer: Layer, keras3: bool) -> tuple[list[Slot], list[Slot]]:
    """Return the slots of Keras's `trainable_weights` and `non_trainable_weights` for `layer`."""
    trainable = [(layer, name) for name in _get_weight_names(layer) if not _is_statistic(name)]
    non_trainable = [(layer, name) for name in _get_weight_names(layer) if _is_statistic(name)]
    for child in layer.children:
        child_slots = _collect_slots(child, keras3)
        trainable, non_trainable = trainable + child_slots[0], non_trainable + child_slots[1]
    if layer.config.get("trainable", True):
        return trainable, non_trainable
    return [], [
        (inner, name) for inner in layer.walk() for name in _get_weight_names(inner)
    ] if keras3 else trainable + non_trainable


class _ArchiveBinder:
    """Binds `.keras` weights, whose paths consist of attribute names and, within a list, class names."""

    def __init__(self, file: KerasFile) -> None:
        self._file: Hdf5 = file.weights
        self._vocabularies = file.vocabularies
        self._keras3 = file.version >= (3, 0)
        self._variables: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self._bound: list[Layer] = []
        self._shared: dict[object, Layer] = {}
        self.unbound: BindingErrors = {}
        for path in file.weights.paths:
            components = [component.lstrip("_") for component in re.split(r"[/\\]", path)]
            if components[-2:-1] == ["vars"]:
                owner = "".join(
                    f"{'layers' if component in _LAYER_LISTS else component}/" for component in components[:-2]
                )
                self._variables[owner][components[-1]] = path

    def bind(self, layer: Layer, path: str) -> None:
        if first := self._find_earlier_occurrence(layer):
            for inner, original in zip(layer.walk(), first.walk()):
                self._copy_bindings(inner, original)
            return
        self._shared[layer.identity or (layer.kind, layer.name)] = layer
        layer.vocabulary = self._vocabularies.get(path, b"")
        self._bind_direct_weights(layer, path)
        for attribute, part in layer.parts.items():
            if isinstance(part, Layer):
                self.bind(part, f"{path}{attribute}/")
                continue
            class_counts = Counter[str]()
            for inner in part:
                name = _to_snake_case(inner.kind)
                numbered = f"{name}_{class_counts[name]}" if class_counts[name] else name
                class_counts[name] += self._keras3 or not self._find_earlier_occurrence(inner)
                self.bind(inner, f"{path}{attribute}/{numbered}/")

    def _find_earlier_occurrence(self, layer: Layer) -> Layer | None:
        """Return the earlier occurrence of a shared `layer`. Keras 2 may omit the shared ID from the first one."""
        if layer.identity is None:
            return None
        marked, unmarked = self._shared.get(layer.identity), self._shared.get((layer.kind, layer.name))
        return marked or (None if self._keras3 else unmarked)

    def _bind_direct_weights(self, layer: Layer, path: str) -> None:
        names_by_owner: defaultdict[str, list[str]] = defaultdict(list)
        for name in _get_weight_names(layer) if layer.kind != "SpectralNormalization" else ():
            names_by_owner[path + name.removesuffix(_get_role(name))].append(name)
        if names_by_owner and not any(map(self._variables.get, names_by_owner)):  # a shared layer is stored only once
            matches = [other for other in self._bound if (other.kind, other.name) == (layer.kind, layer.name)]
            if len(matches) == 1:
                return self._copy_bindings(layer, matches[0])
        for owner_path, names in names_by_owner.items():
            stored = self._variables.get(owner_path, {})
            if stored.keys() != set(map(str, range(len(names)))):
                self.unbound[layer] = _create_count_error(len(names), len(stored))
                return None
            layer.weights |= {name: self._file.read_array(stored[str(index)]) for index, name in enumerate(names)}
        return self._bound.append(layer)

    def _copy_bindings(self, layer: Layer, original: Layer) -> None:
        layer.weights, layer.vocabulary = original.weights, original.vocabulary
        if original in self.unbound:
            self.unbound[layer] = self.unbound[original]


def _to_snake_case(name: str) -> str:
    return re.sub("([a-z])([A-Z])", r"\1_\2", re.sub("(.)([A-Z][a-z]+)", r"\1_\2", name)).lower()
