"""The flags of the C++ `toco` and of every `tflite_convert` version, with the parsers of their values."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from batchconv.lite import constants
from batchconv.lite.settings import UNSUPPORTED_SETTINGS, UnsupportedSetting
from batchconv.options.field import split_names


class LegacyFlag(NamedTuple):
    parse: Callable[[str], Any]
    help: str
    aliases: str = ""


def parse_boolean(text: str) -> bool:
    if text.lower() not in ("true", "t", "1", "false", "f", "0"):
        raise ValueError(f"{text!r} is neither true nor false")
    return text.lower() in ("true", "t", "1")


def _create_choice_parser(**values: Any) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if text.upper() not in values:
            raise ValueError(f"{text!r} is not one of {', '.join(values)}")
        return values[text.upper()]

    return parse


def _create_list_parser(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [parse(item) for item in split_names(text)]


def _parse_shapes(text: str) -> list[list[int | None] | None]:
    try:
        return [
            [None if dim.lower() in ("?", "none") else int(dim) for dim in split_names(shape)] or None
            for shape in text.split(":")
        ]
    except ValueError:
        raise ValueError(f"{text!r} is not of the form 1,224,224,3:1,10") from None


def _parse_rnn_states(text: str) -> list[dict[str, str]]:
    states = [
        dict(item.partition(":")[::2] for item in split_names(group)) for group in re.findall(r"\{([^{}]*)\}", text)
    ]
    required = {"state_array", "back_edge_source_array", "size"}
    allowed = required | {"num_dims", "discardable", "manually_create"}
    is_valid = all(required <= s.keys() <= allowed and (s["size"] + s.get("num_dims", "")).isdecimal() for s in states)
    if not states or not is_valid:
        raise ValueError(f"{text!r} is not of the form {{state_array:h,back_edge_source_array:new_h,size:128}}")
    return states


_NUMBER_TYPES = {"FLOAT": "float32", "FLOAT32": "float32", "QUANTIZED_UINT8": "uint8", "UINT8": "uint8", "INT8": "int8"}
_parse_inference_type = _create_choice_parser(**_NUMBER_TYPES, QUANTIZED_INT8="int8")
_parse_data_type = _create_choice_parser(**_NUMBER_TYPES, INT32="int32", INT64="int64", BOOL="bool", STRING="string")
_parse_output_format = _create_choice_parser(
    **{name: getattr(constants, name) for name in ("TFLITE", "GRAPHVIZ_DOT", "TENSORFLOW_GRAPHDEF")}
)

SUPPORTED_FLAGS: Mapping[str, LegacyFlag] = {
    "output_file": LegacyFlag(str, "the file to write"),
    "graph_def_file": LegacyFlag(str, "a frozen GraphDef"),
    "saved_model_dir": LegacyFlag(str, "a SavedModel", "savedmodel_directory"),
    "keras_model_file": LegacyFlag(str, "a .h5 or .keras file"),
    "input_file": LegacyFlag(str, "a model in any supported format"),
    "input_format": LegacyFlag(
        _create_choice_parser(TENSORFLOW_GRAPHDEF="graphdef", TFLITE="tflite"), "checked against the file"
    ),
    "output_format": LegacyFlag(_parse_output_format, "TFLITE, GRAPHVIZ_DOT or TENSORFLOW_GRAPHDEF"),
    "saved_model_tag_set": LegacyFlag(split_names, "the tags of the graph", "savedmodel_tagset"),
    "saved_model_signature_key": LegacyFlag(split_names, "the signature to convert"),
    "input_arrays": LegacyFlag(split_names, "tensors to feed", "input_array"),
    "output_arrays": LegacyFlag(split_names, "tensors to compute", "output_array"),
    "input_shapes": LegacyFlag(_parse_shapes, "such as 1,224,224,3:1,10", "input_shape"),
    "input_data_types": LegacyFlag(
        _create_list_parser(_parse_data_type), "checked against the inputs", "input_data_type"
    ),
    "batch_size": LegacyFlag(int, "the first dimension of inputs that leave it unknown"),
    "rnn_states": LegacyFlag(_parse_rnn_states, "tensors that the model keeps between calls"),
    "inference_type": LegacyFlag(_parse_inference_type, "FLOAT, QUANTIZED_UINT8 or INT8"),
    "inference_input_type": LegacyFlag(_parse_inference_type, "the dtype of float inputs", "input_type input_types"),
    "inference_output_type": LegacyFlag(_parse_inference_type, "the dtype of float outputs"),
    "mean_values": LegacyFlag(_create_list_parser(float), "for each input: real = (stored - mean) / std", "mean_value"),
    "std_dev_values": LegacyFlag(_create_list_parser(float), "for each input", "std_dev_value std_values std_value"),
    "default_ranges_min": LegacyFlag(
        float, "for experiments: the minimum of tensors without a calibrated or trained range"
    ),
    "default_ranges_max": LegacyFlag(float, "the maximum of those tensors"),
    "post_training_quantize": LegacyFlag(parse_boolean, "store weights in 8 bits", "quantize_weights"),
    "quantize_to_float16": LegacyFlag(parse_boolean, "with --post_training_quantize: in 16-bit floats instead"),
    "allow_float64_narrowing": LegacyFlag(
        parse_boolean,
        "compute float64 arithmetic in float32, even where that loses precision",
        "allow-float64-narrowing",
    ),
    "allow_custom_ops": LegacyFlag(parse_boolean, "write ops that have no builtin as custom operators"),
    "target_ops": LegacyFlag(split_names, "TFLITE_BUILTINS, SELECT_TF_OPS or TFLITE_BUILTINS_INT8"),
    "enable_select_tf_ops": LegacyFlag(parse_boolean, "write ops that have no builtin as Flex operators"),
    "dump_graphviz_dir": LegacyFlag(str, "a directory for a graph dump after each pass", "dump_graphviz"),
    "dump_graphviz_video": LegacyFlag(parse_boolean, "no effect: the graph dumps always cover every pass"),
}

_SHARED_SWITCHES = (
    "experimental_new_converter experimental_new_quantizer drop_control_dependency reorder_across_fake_quant "
    "change_concat_input_ranges unfold_batchmatmul"
)
_NO_OP_SWITCHES = (
    "enable_v1_converter variable_batch allow_nonascii_arrays allow_nudging_weights_to_use_fast_gemm_kernel "
    "debug_disable_recurrent_cell_fusion split_tflite_lstm_inputs allow_bfloat16"
)
_INT16_RANGES = UnsupportedSetting(
    "TOCO's 16-bit LSTM cell is never written; `batchconv convert --quantize int16x8` uses 16 bits"
)

UNSUPPORTED_SWITCHES: Mapping[str, UnsupportedSetting] = {
    **{name: UNSUPPORTED_SETTINGS[name] for name in _SHARED_SWITCHES.split()},
    **dict.fromkeys(_NO_OP_SWITCHES.split(), UnsupportedSetting()),
    "allow_dynamic_tensors": UnsupportedSetting(),
    "allow_nonexistent_arrays": UnsupportedSetting("an unknown tensor name is always an error"),
    "drop_fake_quant": UnsupportedSetting(
        "removing fake quantization changes what the model computes; export the graph without fake quantization"
    ),
    "propagate_fake_quant_num_bits": UnsupportedSetting("one --inference_type applies to the whole model"),
    "force_select_tf_ops": UnsupportedSetting("ops that have a builtin never become Flex ops"),
}
UNSUPPORTED_VALUE_FLAGS: Mapping[str, UnsupportedSetting] = {
    "dedupe_array_min_size_bytes": UnsupportedSetting(),
    "conversion_summary_dir": UNSUPPORTED_SETTINGS["conversion_summary_dir"],
    "default_int16_ranges_min": _INT16_RANGES,
    "default_int16_ranges_max": _INT16_RANGES,
    "model_flags_file": UnsupportedSetting("flags are read only from the command line"),
    "arrays_extra_info_file": UnsupportedSetting(
        "ranges come from fake quantization or from `batchconv convert --calibration`"
    ),
    "accumulation_type": UnsupportedSetting("the runtime chooses how to accumulate", ("FLOAT", "FLOAT32")),
    "custom_opdefs": UnsupportedSetting(
        "--allow_custom_ops takes a custom op's types from the graph, and needs no definition"
    ),
    "experimental_select_user_tf_ops": UnsupportedSetting(
        "--target_ops=SELECT_TF_OPS already allows any op that has no builtin"
    ),
    "model_checks": UnsupportedSetting("`batchconv inspect --json` counts the operators of the result"),
}
