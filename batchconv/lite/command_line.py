"""Translation of `toco` and `tflite_convert` flags into a configured `TFLiteConverter`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from batchconv import readers
from batchconv.diagnostics import ConversionError, Origin, Problem
from batchconv.file_errors import report_file_errors
from batchconv.lite import constants
from batchconv.lite.converter import TFLiteConverter
from batchconv.lite.flags import UNSUPPORTED_SWITCHES, UNSUPPORTED_VALUE_FLAGS
from batchconv.lite.settings import create_option_error

Flags = Mapping[str, Any]  # the parsed values of the flags that were passed, by canonical name

_SOURCE_FLAGS = ("graph_def_file", "saved_model_dir", "keras_model_file", "input_file")
_SAME_NAME_SETTINGS = (
    "output_format inference_type inference_input_type inference_output_type post_training_quantize allow_custom_ops "
    "dump_graphviz_dir dump_graphviz_video allow_float64_narrowing"
)


def create_converter(flags: Flags) -> TFLiteConverter:
    _reject_unsupported_flags(flags)
    source = _get_source_path(flags)
    states = flags.get("rnn_states", ())
    selection: dict[str, Any] = {
        "input_arrays": flags.get("input_arrays"),
        "output_arrays": flags.get("output_arrays"),
        "signatures": flags.get("saved_model_signature_key"),
        "tags": flags.get("saved_model_tag_set"),
        "rnn_states": {state["state_array"]: state["back_edge_source_array"] for state in states},
    }
    shapes: dict[str, Any] = {}

    def build_converter() -> TFLiteConverter:
        batch = next((shape[0] for shape in shapes.values() if shape), None) or flags.get("batch_size", 1)
        state_shapes = {
            s["state_array"]: [batch, *[1] * (int(s.get("num_dims", 2)) - 2), int(s["size"])] for s in states
        }
        instance = TFLiteConverter.from_file(source, input_shapes=shapes | state_shapes, **selection)
        _configure_converter(instance, flags)
        return instance

    if "input_shapes" in flags:
        shapes |= _map_values_to_inputs(flags, "input_shapes", build_converter().get_input_arrays())
    if "batch_size" in flags:
        dynamic_batch_inputs = [x for x in build_converter().source_inputs() if x.shape and x.shape[0] == -1]
        shapes |= {x.name: [flags["batch_size"], *(x.shape or ())[1:]] for x in dynamic_batch_inputs}
    instance = build_converter()
    if stats := _check_flag_pair(flags, "mean_values", "std_dev_values"):
        means, deviations = (_map_values_to_inputs(flags, name, instance.get_input_arrays()) for name in stats)
        instance.quantized_input_stats = {name: (means[name], deviations[name]) for name in means}
    if "input_data_types" in flags:
        _check_data_types(instance, flags)
    return instance


def _configure_converter(converter: TFLiteConverter, flags: Flags) -> None:
    for name in flags.keys() & _SAME_NAME_SETTINGS.split():
        setattr(converter, name, flags[name])
    if bounds := _check_flag_pair(flags, "default_ranges_min", "default_ranges_max"):
        converter.default_ranges_stats = tuple(flags[name] for name in bounds)
    flex = ["SELECT_TF_OPS"] * flags.get("enable_select_tf_ops", False)
    converter.target_spec.supported_ops = [*flags.get("target_ops", ["TFLITE_BUILTINS"]), *flex]
    converter.target_spec.supported_types = [constants.FLOAT16] * flags.get("quantize_to_float16", False)


def _reject_unsupported_flags(flags: Flags) -> None:
    problems: list[Problem] = []
    for name, setting in {**UNSUPPORTED_SWITCHES, **UNSUPPORTED_VALUE_FLAGS}.items():
        try:
            setting.check(f"--{name}", flags.get(name))
        except ConversionError as error:
            problems += error.problems
    if flags.get("allow_dynamic_tensors") is False:
        reason = "operators with value-dependent result shapes are always allowed"
        problems.append(Problem(Origin("--allow_dynamic_tensors", "option"), reason))
    if problems:
        raise ConversionError(problems)


def _get_source_path(flags: Flags) -> Path:
    if len(source_paths := [flags[name] for name in _SOURCE_FLAGS if name in flags]) != 1:
        raise create_option_error(
            "--graph_def_file",
            "exactly one of --graph_def_file, --saved_model_dir, --keras_model_file and --input_file is required",
        )
    path = Path(source_paths[0])
    # TOCO applied `--input_format` only to `--input_file`, and scripts often pass it with the other source flags.
    if "input_format" in flags and "input_file" in flags:
        with report_file_errors(path):
            kind = readers.identify(path).kind
        if kind != flags["input_format"]:
            raise create_option_error(
                "--input_format", f"--input_format is {flags['input_format']}, but the file's format is {kind}"
            )
    return path


def _check_flag_pair(flags: Flags, first: str, second: str) -> tuple[str, ...]:
    if (first in flags) != (second in flags):
        raise create_option_error(f"--{first}", f"--{first} and --{second} must be passed together")
    return (first, second) if first in flags else ()


def _map_values_to_inputs(flags: Flags, name: str, inputs: Sequence[str]) -> dict[str, Any]:
    if len(flags[name]) != len(inputs):
        raise create_option_error(f"--{name}", f"got {len(flags[name])} entries for the inputs {', '.join(inputs)}")
    return dict(zip(inputs, flags[name]))


def _check_data_types(converter: TFLiteConverter, flags: Flags) -> None:
    """Check that each `--input_data_types` entry is the input's dtype in the source or in the converted model."""
    inputs = converter.source_inputs()
    declared_dtypes = _map_values_to_inputs(flags, "input_data_types", [x.name for x in inputs])
    quantized = flags.get("inference_input_type", flags.get("inference_type"))
    for x in inputs:
        if declared_dtypes[x.name] not in (x.dtype, quantized if x.dtype == "float32" else None):
            hint = "To change an input's dtype, use --inference_input_type."
            raise create_option_error(
                "--input_data_types", f"got {declared_dtypes[x.name]}, but input {x.name!r} is {x.dtype}", hint
            )
