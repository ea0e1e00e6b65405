"""The registry of layer importers. Each importer emits IR ops, and its signature is the layer's schema."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, Node
from batchconv.ir.fast_dataclass import fast_dataclass

Config = Mapping[str, Any]
WeightNames = Callable[[Config], Sequence[str]]

EXPORT_HINT = (
    "Export it from Keras as a SavedModel, with `model.export(directory)`, and convert that; "
    "or exclude the layer with --inputs or --outputs."
)


def create_truncation_error(x: Node) -> DiagnosticError:
    return DiagnosticError(
        f"for {x.dtype.name} input, Keras truncates or overflows in this layer, depending on its version",
        "Cast the input to floats first, or export the model as a SavedModel.",
    )


class PolicyCast(Enum):
    """Which arguments of a layer Keras casts to an integer `dtype` policy."""

    FLOATS = auto()  # Keras 3's autocast
    ALL = auto()  # the image preprocessing layers
    NONE = auto()


class LayerKind(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[str, ...]
    settings: frozenset[str]
    required: frozenset[str]
    ignores: frozenset[str]
    weights: WeightNames
    keeps_mask: bool
    floats: bool
    truncates: bool
    policy_cast: PolicyCast

    def coerce_setting(self, setting: str, value: Any) -> Any:
        """Coerce the JSON `value` to the annotated type of the importer's parameter `setting`."""
        declared = self.function.__annotations__.get(setting)
        if value is not None and declared in (int, int | None, list[int]):
            return map_structure(to_int, value)
        return bool(value) if declared is bool else value


LAYERS: dict[str, LayerKind] = {}


def layer[F: Callable[..., Any]](
    *classes: str,
    weights: WeightNames = lambda config: (),
    ignores: str = "",
    keeps_mask: bool = False,
    floats: bool = False,
    truncates: bool = False,
    policy_cast: PolicyCast = PolicyCast.FLOATS,
) -> Callable[[F], F]:
    """Register `function(call, *arguments, **settings)` as the importer of the Keras layer `classes`.

    `arguments` are the layer's call arguments and `settings` its config. The importer returns a node, a `Tensor` with a
    mask, or a list of those.

    `weights` names the variables in Keras's order, each prefixed with the attribute of the sublayer that owns it, if
    any. A setting that is neither a parameter nor in `ignores` is rejected unless it is None or False. `keeps_mask`
    propagates the first argument's mask to the result. `floats` casts that argument to float32, unless `PolicyCast.ALL`
    applies an integer policy. `truncates` rejects integers there, which Keras 3 would truncate.
    """

    def register(function: F) -> F:
        code = function.__code__
        settings = frozenset(code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount])
        for name in classes:
            assert name not in LAYERS, name
            LAYERS[name] = LayerKind(
                function,
                code.co_varnames[1 : code.co_argcount],
                settings,
                settings - set(function.__kwdefaults__ or ()),
                frozenset(ignores.split()),
                weights,
                keeps_mask,
                floats,
                truncates,
                policy_cast,
            )
        return function

    return register


def append_optional_bias(*names: str) -> WeightNames:
    """Return the weight `names`, followed by a bias with the same owner as the last one if `use_bias` is set."""
    bias = names[-1][: names[-1].rfind("/") + 1] + "bias"
    return lambda config: (*names, bias) if config.get("use_bias", True) else names


def expand_ranks(*patterns: str) -> list[str]:
    return [pattern.format(f"{rank}D") for pattern in patterns for rank in (1, 2, 3)]


@fast_dataclass(frozen=False, eq=False)
class Tensor:
    """A node with its Keras metadata. Mutable because, as in Keras, a layer can clear the mask for later consumers."""

    node: Node
    mask: Node | None = None
    declared: DType | None = None  # Keras's float dtype, if the node is computed in float32 instead


def get_policy_dtype(policy: Any) -> DType:
    """Return the compute dtype of a layer's `policy`, or the dtype of an input."""
    name = policy["config"].get("name", "_from_") if isinstance(policy, dict) else policy or "float32"
    if "_from_" in name or (isinstance(policy, dict) and "Quantized" in policy["class_name"]):
        raise DiagnosticError("the layer was quantized by Keras", "Convert the float model, with --quantize.")
    return np.dtype(object if name == "string" else name.removeprefix("mixed_"))


def is_keras_module(module: str) -> bool:
    return module.partition(".")[0] in ("keras", "tf_keras", "tensorflow")


def to_int(number: Any) -> int:
    if number != int(number):
        raise DiagnosticError(f"expected an integer; got {number!r}")
    return int(number)


def map_structure(function: Callable[[Any], Any], structure: Any) -> Any:
    """Apply `function` to each leaf of `structure`, which nests lists, dictionaries and slices."""
    if type(structure) in (list, tuple):
        return [map_structure(function, item) for item in structure]
    if isinstance(structure, dict):
        return {key: map_structure(function, item) for key, item in structure.items()}
    if isinstance(structure, slice):
        return slice(*map_structure(function, [structure.start, structure.stop, structure.step]))
    return function(structure)


def flatten_structure(structure: Any) -> list[Any]:
    """Return the leaves of `structure` in Keras's order, which sorts dictionary keys."""
    if isinstance(structure, dict):
        structure = [structure[key] for key in sorted(structure)]
    elif isinstance(structure, slice):
        structure = [structure.start, structure.stop, structure.step]
    if type(structure) in (list, tuple):
        return [leaf for item in structure for leaf in flatten_structure(item)]
    return [structure]


def to_list(value: Any, count: int = 1) -> list[Any]:
    """Return a sequence `value` as a list, or a scalar `value` repeated `count` times."""
    return list(value) if isinstance(value, list | tuple | range) else [value] * count


@contextmanager
def translate_config_errors() -> Iterator[None]:
    """Turn exceptions into diagnostics: a config has no schema, so any key may be missing or of the wrong type."""
    try:
        yield
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise DiagnosticError(f"the config is invalid or unsupported ({error!r})") from error
