"""The settings of TensorFlow's converter. Each is supported, has no effect, or is rejected on assignment."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, ClassVar, NamedTuple

from batchconv.diagnostics import ConversionError, Origin, Problem, suggest_close_match
from batchconv.lite import constants


class Optimize(Enum):
    DEFAULT = "DEFAULT"
    OPTIMIZE_FOR_SIZE = "OPTIMIZE_FOR_SIZE"
    OPTIMIZE_FOR_LATENCY = "OPTIMIZE_FOR_LATENCY"
    EXPERIMENTAL_SPARSITY = "EXPERIMENTAL_SPARSITY"


class OpsSet(Enum):
    TFLITE_BUILTINS = "TFLITE_BUILTINS"
    SELECT_TF_OPS = "SELECT_TF_OPS"
    TFLITE_BUILTINS_INT8 = "TFLITE_BUILTINS_INT8"
    EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8 = (
        "EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8"
    )
    EXPERIMENTAL_STABLEHLO_OPS = "EXPERIMENTAL_STABLEHLO_OPS"


@dataclass
class RepresentativeDataset:
    input_gen: Callable[[], Iterable[Any]]


def create_option_error(name: str, reason: str, hint: str = "") -> ConversionError:
    return ConversionError([Problem(Origin(name, "option"), reason, hint)])


class UnsupportedSetting(NamedTuple):
    """A setting that has no equivalent option.

    If `reason` is set, a true value outside `accepted_values` is rejected.
    """

    reason: str = ""
    accepted_values: tuple[Any, ...] = ()

    def check(self, name: str, value: Any) -> None:
        if self.reason and value and value not in self.accepted_values:
            raise create_option_error(name, self.reason)


# These select TensorFlow's internal passes or relax its checks, and do not change what a model computes.
_NO_OP_SETTINGS = (
    "experimental_new_converter experimental_enable_mlir_converter experimental_new_quantizer "
    "experimental_new_dynamic_range_quantizer experimental_enable_resource_variables experimental_lower_to_saved_model "
    "exclude_conversion_metadata drop_control_dependency reorder_across_fake_quant change_concat_input_ranges "
    "_experimental_lower_tensor_list_ops _experimental_default_to_single_batch_in_tensor_list_ops "
    "_experimental_enable_dynamic_update_slice _experimental_use_buffer_offset"
)
_DEBUG_SETTINGS = (
    "conversion_summary_dir ir_dump_dir ir_dump_pass_regex ir_dump_func_regex enable_timing print_ir_before "
    "print_ir_after print_ir_module_scope elide_elementsattrs_if_larger serialize_debug_metadata enable_debug debug_dir"
)
UNSUPPORTED_SETTINGS: Mapping[str, UnsupportedSetting] = {
    **dict.fromkeys(_NO_OP_SETTINGS.split(), UnsupportedSetting()),
    **dict.fromkeys(
        _DEBUG_SETTINGS.split(),
        UnsupportedSetting("this setting debugs TensorFlow's passes; use --explain or --dump-graphviz"),
    ),
    "unfold_batchmatmul": UnsupportedSetting("batchconv avoids an operator only for a target_runtime that lacks it"),
    "legalize_custom_tensor_list_ops": UnsupportedSetting("tensor lists always become builtin operators"),
    "canonicalizing_inf_as_min_max_float": UnsupportedSetting("infinities are always kept"),
    "experimental_use_stablehlo_quantizer": UnsupportedSetting("batchconv writes no StableHLO"),
    "experimental_stablehlo_quantizer_config": UnsupportedSetting("batchconv writes no StableHLO"),
    "_experimental_full_integer_quantization_bias_type": UnsupportedSetting(
        "the activation dtype determines the bias dtype"
    ),
}


class _StrictAttributes:
    """Rejects unknown attributes, which TensorFlow accepts and ignores."""

    _fixed: ClassVar[Mapping[str, UnsupportedSetting]] = {}
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._fixed:
            self._fixed[name].check(name, value)
        elif name not in self.__dataclass_fields__:
            valid_names = [*self.__dataclass_fields__, *self._fixed]
            raise AttributeError(
                f"{type(self).__name__} has no setting {name!r} here. {suggest_close_match(name, valid_names)}"
            )
        super().__setattr__(name, value)


@dataclass
class TargetSpec(_StrictAttributes):
    supported_ops: Any = field(default_factory=lambda: {OpsSet.TFLITE_BUILTINS})
    supported_types: Any = field(default_factory=set)
    _fixed = {
        "experimental_select_user_tf_ops": UnsupportedSetting(
            "SELECT_TF_OPS already allows any op that has no builtin"
        ),
        "experimental_supported_backends": UnsupportedSetting(
            "batchconv does not check a model against delegates", (["CPU"], {"CPU"})
        ),
    }


@dataclass(kw_only=True)
class Settings(_StrictAttributes):
    """The union of the TensorFlow 1 and TensorFlow 2 converters' attributes."""

    optimizations: Any = field(default_factory=list)
    representative_dataset: Any = None
    target_spec: Any = field(default_factory=TargetSpec)
    inference_type: Any = constants.FLOAT
    inference_input_type: Any = None
    inference_output_type: Any = None
    quantized_input_stats: Any = field(default_factory=dict)
    default_ranges_stats: Any = None
    post_training_quantize: bool = False
    target_ops: Any = None
    allow_custom_ops: bool = False
    allow_float64_narrowing: bool = False  # TensorFlow has no such setting
    output_format: Any = constants.TFLITE
    dump_graphviz_dir: Any = None
    dump_graphviz_video: bool = False
    _experimental_disable_per_channel: bool = False
    _experimental_disable_per_channel_quantization_for_dense_layers: bool = False
    # keywords of `batchconv.convert`, which take precedence
    batchconv_options: dict[str, Any] = field(default_factory=dict)
    _fixed = UNSUPPORTED_SETTINGS
