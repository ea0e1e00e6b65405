"""Validating quantization options, and resolving the input and layer names in them."""

import math
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from numbers import Real

from batchconv.builder import ReplacementHistory
from batchconv.diagnostics import ConversionError, Origin, Problem, suggest_close_match
from batchconv.ir import Graph, Model, Node
from batchconv.ir.types import F32
from batchconv.options import Options
from batchconv.options.quantization import INTEGER_MODES, WEIGHT_MODES

GENERATED_INPUT_MODES = ("dynamic", "int4")  # guarded even without calibration data
_ALL_MODES = WEIGHT_MODES + INTEGER_MODES
_MODES_BY_OPTION = {
    "calibration": _ALL_MODES,
    "keep_float": _ALL_MODES,
    "accuracy_guard": _ALL_MODES,
    "accuracy_floor": _ALL_MODES,
    "per_channel": ("dynamic", "int4", *INTEGER_MODES),
    "default_range": INTEGER_MODES,
    "integers_only": INTEGER_MODES,
    "block_size": ("int4",),
}
_INTERFACE_TYPES = {"int8": ("int8", "uint8"), "uint8": ("uint8", "int8"), "int16x8": ("int16",)}


def create_option_problem(name: str, reason: str, hint: str = "") -> Problem:
    return Problem(Origin(name, "option"), reason, hint)


def check_options(options: Options, model: Model) -> None:
    if problems := [*_check_applicability(options), *_check_values(options), *_check_input_stats(options, model)]:
        raise ConversionError(problems)


def is_option_set(options: Options, name: str) -> bool:
    value, default = getattr(options, name), getattr(Options, name)
    return value is not None if default is None else bool(value != default)


def _check_applicability(options: Options) -> Iterator[Problem]:
    mode = options.quantize
    for name, modes in _MODES_BY_OPTION.items():
        if mode not in modes and is_option_set(options, name):
            yield create_option_problem(name, f"the option applies only where quantize is {', '.join(modes)}")
    for name in ("input_type", "output_type"):
        if (type := getattr(options, name)) in (None, "float32"):
            continue
        if mode in INTEGER_MODES and type not in _INTERFACE_TYPES[mode]:
            yield create_option_problem(
                name, f"with {mode} the type must be float32 or {' or '.join(_INTERFACE_TYPES[mode])}; got {type}"
            )
        elif mode not in INTEGER_MODES and not (name == "input_type" and options.input_stats):
            hint = "Or give input_stats, to dequantize the input." if name == "input_type" else ""
            yield create_option_problem(name, f"{type} applies only where quantize is {', '.join(INTEGER_MODES)}", hint)
    if options.input_stats and mode not in INTEGER_MODES and options.input_type in (None, "float32"):
        yield create_option_problem(
            "input_stats", "the option describes integer inputs, but input_type is float32", "Set input_type."
        )
    if options.integers_only and options.keep_float:
        yield create_option_problem("keep_float", "keep_float contradicts integers_only")
    if mode and is_option_set(options, "accuracy_floor"):
        if not options.accuracy_guard:
            yield create_option_problem("accuracy_floor", "a floor has no effect with accuracy_guard=False")
        elif options.calibration is None and mode not in GENERATED_INPUT_MODES:
            yield create_option_problem(
                "accuracy_floor", f"quantize={mode!r} needs calibration data to measure accuracy"
            )


def _is_pair(value: object) -> bool:
    try:
        first, second = value  # type: ignore[misc]
    except (TypeError, ValueError):
        return False
    return all(isinstance(number, Real) and math.isfinite(number) for number in (first, second))  # type: ignore[has-type]


def _check_values(options: Options) -> Iterator[Problem]:
    if (bounds := options.default_range) is not None and not (_is_pair(bounds) and bounds[0] < bounds[1]):
        yield create_option_problem("default_range", f"expected a minimum and a larger maximum; got {bounds!r}")
    if not _is_pair((options.accuracy_floor, 0)) or not 0 <= options.accuracy_floor <= 120:
        yield create_option_problem(
            "accuracy_floor", f"the value must be from 0 to 120 dB; got {options.accuracy_floor!r}"
        )
    if not isinstance(options.block_size, int) or options.block_size < 1 or options.block_size % 32:
        yield create_option_problem("block_size", f"the value must be a multiple of 32; got {options.block_size!r}")


def _check_input_stats(options: Options, model: Model) -> Iterator[Problem]:
    inputs = {name: node for graph in model.signatures.values() for name, node in map_inputs_by_name(graph).items()}
    for name, stats in (options.input_stats or {}).items():
        origin = Origin(name, "input_stats of")
        if (node := inputs.get(strip_output_index(name))) is None:
            yield Problem(origin, "the model has no such input", suggest_close_match(name, inputs))
        elif node.dtype != F32:
            yield Problem(origin, f"only a float32 input can be quantized; got {node.type}")
        elif not _is_pair(stats) or stats[1] <= 0:
            yield Problem(origin, f"expected a mean and a positive standard deviation; got {stats!r}")


def strip_output_index(tensor_name: str) -> str:
    return tensor_name.removesuffix(":0")


def map_inputs_by_name(graph: Graph) -> dict[str, Node]:
    """Return the inputs of `graph`, keyed by both tensor name and signature name."""
    by_tensor = {strip_output_index(name): graph.inputs[key] for key, name in graph.input_tensor_names.items()}
    return by_tensor | {strip_output_index(key): node for key, node in graph.inputs.items()}


def find_matching_layers(
    patterns: Sequence[str], model: Model, source: Model | None, replacement_history: ReplacementHistory
) -> set[Origin]:
    """Return the source locations of the nodes that match `patterns`, directly or through a node fused into them."""
    if not patterns:
        return set()
    live = set(model.walk())
    names = [(node.origin.name, node.origin) for node in live if node.inputs]
    for graph in source.signatures.values() if source else ():
        fused_into: dict[Node, Node] = {}
        for node in reversed(list(graph)):
            final = node
            for replacements in replacement_history:
                final = replacements.get(final, final)
            if fused_node := final if final in live and final.inputs else fused_into.get(node) if node.inputs else None:
                names.append((node.origin.name, fused_node.origin))
                fused_into.update(dict.fromkeys(node.inputs, fused_node))
    origins, problems = set[Origin](), []
    for pattern in map(strip_output_index, patterns):
        scope = f"/{pattern.strip('/')}/"
        if not (matches := {origin for name, origin in names if scope in f"/{name}/" or fnmatchcase(name, pattern)}):
            hint = suggest_close_match(pattern, sorted({name for name, _ in names}))
            problems.append(create_option_problem("keep_float", f"no layer is named {pattern!r}", hint))
        origins |= matches
    if problems:
        raise ConversionError(problems)
    return origins
