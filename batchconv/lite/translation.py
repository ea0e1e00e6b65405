"""Translation of `TFLiteConverter` settings into conversion options."""

from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any

import numpy as np

from batchconv.diagnostics import suggest_close_match
from batchconv.lite import constants
from batchconv.lite.settings import OpsSet, Optimize, Settings, create_option_error

Warn = Callable[[str], None]

_FORMATS = {constants.TFLITE: "tflite", constants.GRAPHVIZ_DOT: "graphviz", constants.TENSORFLOW_GRAPHDEF: "graphdef"}
_INT16 = OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8


def translate_settings(settings: Settings, has_trained_ranges: Callable[[], bool], warn: Warn) -> dict[str, Any]:
    """Return the `convert` keywords for `settings`. Call `warn` for each setting that TensorFlow silently ignores."""
    ops = _get_op_sets(settings)
    if OpsSet.EXPERIMENTAL_STABLEHLO_OPS in ops:
        raise create_option_error("supported_ops", "batchconv writes no StableHLO")
    if ops == {OpsSet.SELECT_TF_OPS}:
        raise create_option_error(
            "supported_ops", "ops that have a builtin never become Flex ops", "Add TFLITE_BUILTINS."
        )
    if settings.output_format not in _FORMATS:
        raise create_option_error("output_format", f"{settings.output_format!r} is not a format of `lite.constants`")
    if settings.dump_graphviz_video and not settings.dump_graphviz_dir:
        raise create_option_error("dump_graphviz_video", "dump_graphviz_video requires dump_graphviz_dir")
    return {
        **get_operator_options(settings),
        "allow_float64_narrowing": bool(settings.allow_float64_narrowing),
        "output_format": _FORMATS[settings.output_format],
        "dump_graphviz": settings.dump_graphviz_dir or None,
        **_translate_quantization(settings, ops, has_trained_ranges, warn),
    }


def get_operator_options(settings: Settings) -> dict[str, bool]:
    flex = OpsSet.SELECT_TF_OPS in _get_op_sets(settings)
    return {"allow_custom_ops": bool(settings.allow_custom_ops), "allow_flex_ops": flex}


def _get_op_sets(settings: Settings) -> set[OpsSet]:
    return _to_enum_members(OpsSet, settings.target_ops or settings.target_spec.supported_ops, "supported_ops")


def _to_enum_members[E: Enum](enum_type: type[E], value: Any, setting: str) -> set[E]:
    """Convert `value` to members of `enum_type`. Matching is by name, so TensorFlow's enumerations are accepted too."""
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value] if value else []
    names = [str(getattr(item, "name", item)) for item in items]
    for name in names:
        if name not in enum_type.__members__:
            raise create_option_error(
                setting,
                f"{name!r} is not a member of {enum_type.__name__}",
                suggest_close_match(name, enum_type.__members__),
            )
    return {enum_type[name] for name in names}


def _get_dtype_name(dtype: Any, setting: str, *allowed: str) -> str:
    try:
        name = dtype.name if isinstance(getattr(dtype, "name", None), str) else np.dtype(dtype).name
    except TypeError:
        name = str(dtype)
    if name not in allowed:
        raise create_option_error(setting, f"dtype must be one of {', '.join(allowed)}; got {name}")
    return str(name)


def _translate_quantization(
    settings: Settings, ops: set[OpsSet], has_trained_ranges: Callable[[], bool], warn: Warn
) -> dict[str, Any]:
    inference_dtype = _get_dtype_name(
        settings.inference_type or constants.FLOAT, "inference_type", "float32", "uint8", "int8"
    )
    input_dtype, output_dtype = (
        _get_dtype_name(getattr(settings, name) or inference_dtype, name, "float32", "uint8", "int8", "int16")
        for name in ("inference_input_type", "inference_output_type")
    )
    dataset = getattr(settings.representative_dataset, "input_gen", settings.representative_dataset)
    mode = _select_quantization_mode(settings, ops, inference_dtype, dataset is not None, has_trained_ranges, warn)
    is_integer_mode = mode in ("int8", "uint8", "int16x8")
    options: dict[str, Any] = {"quantize": mode}
    options |= {
        name: type for name, type in (("input_type", input_dtype), ("output_type", output_dtype)) if type != "float32"
    }
    for option, value, applies, setting, prerequisite in (
        ("calibration", dataset, mode is not None, "The representative dataset", "optimizations"),
        (
            "input_stats",
            settings.quantized_input_stats or None,
            input_dtype != "float32",
            "The input's mean",
            "integer inputs",
        ),
        ("default_range", settings.default_ranges_stats, is_integer_mode, "The default range", "integer inference"),
    ):
        if value is not None and applies:
            options[option] = value
        elif value is not None:
            warn(f"{setting} has no effect without {prerequisite}, here as in TensorFlow.")
    if (
        is_integer_mode
        and ops & {OpsSet.TFLITE_BUILTINS_INT8, _INT16}
        and not ops & {OpsSet.TFLITE_BUILTINS, OpsSet.SELECT_TF_OPS}
    ):
        options["integers_only"] = True
    disables_dense_per_channel = settings._experimental_disable_per_channel_quantization_for_dense_layers
    if mode not in (None, "float16") and (settings._experimental_disable_per_channel or disables_dense_per_channel):
        options["per_channel"] = False
        if not settings._experimental_disable_per_channel:
            warn("Per-channel scales are off for convolutions too. For an old runtime, set target_runtime instead.")
    return options


def _select_quantization_mode(
    settings: Settings,
    ops: set[OpsSet],
    inference_dtype: str,
    has_dataset: bool,
    has_trained_ranges: Callable[[], bool],
    warn: Warn,
) -> str | None:
    optimizations = _to_enum_members(Optimize, settings.optimizations, "optimizations")
    if Optimize.EXPERIMENTAL_SPARSITY in optimizations:
        raise create_option_error("optimizations", "batchconv writes no sparse tensors")
    optimizes = bool(optimizations or settings.post_training_quantize)
    types = {
        _get_dtype_name(type, "supported_types", "float32", "float16", "int8")
        for type in settings.target_spec.supported_types or ()
    }
    requests_int8 = inference_dtype == "int8" or OpsSet.TFLITE_BUILTINS_INT8 in ops or "int8" in types
    if "float16" in types and (requests_int8 or inference_dtype == "uint8" or _INT16 in ops):
        raise create_option_error("supported_types", "float16 contradicts the request for integers")
    if inference_dtype == "uint8":
        return "uint8"
    if _INT16 in ops:
        return "int16x8"
    if requests_int8:
        return "int8"
    if "float16" in types and not optimizes:
        warn("float16 has no effect without optimizations or post_training_quantize, here as in TensorFlow.")
    if not optimizes:
        return None
    return "float16" if "float16" in types else "int8" if has_dataset or has_trained_ranges() else "dynamic"
