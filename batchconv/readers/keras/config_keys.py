"""The config keys of Keras's built-in layers.

An `.h5` file records a layer's class name but not its module. The keys of the config are then the only evidence that a
class with a built-in name is a custom one.
"""

from collections.abc import Mapping
from typing import Any

type Version = tuple[int, int]

_LATEST_VERSION = (3, 16)  # the tables describe Keras 2.0 to this version
_RANKS = ("1D", "2D", "3D")
_CONVOLUTION = "kernel_size strides padding activation use_bias"
_RECURRENT = "activation use_bias dropout recurrent_dropout"


def _expand_table(table: Mapping[str, str]) -> dict[str, frozenset[str]]:
    """Expand a table of space-separated class names and keys. In a class name, `*` stands for each of `_RANKS`."""
    return {
        pattern.replace("*", rank): frozenset(keys.split())
        for patterns, keys in table.items()
        for pattern in patterns.split()
        for rank in _RANKS
    }


# Keys that every version writes. The keys that a layer's importer requires need not be repeated.
_ALWAYS_WRITTEN = _expand_table(
    {
        "Dense": "activation use_bias",
        "EinsumDense": "output_shape activation bias_axes",
        "Embedding": "input_dim output_dim mask_zero",
        "Masking": "mask_value",
        "ActivityRegularization": "l1 l2",
        "Dropout AlphaDropout GaussianDropout SpatialDropout*": "rate",
        "GaussianNoise": "stddev",
        "ReLU": "max_value",
        "PReLU": "shared_axes",
        "Softmax": "axis",
        "SpectralNormalization": "power_iterations",
        "MultiHeadAttention": "num_heads key_dim value_dim use_bias output_shape attention_axes",
        "GroupedQueryAttention GroupQueryAttention": "head_dim num_query_heads num_key_value_heads use_bias",
        "Conv* Conv*Transpose": f"filters {_CONVOLUTION}",
        "SeparableConv*": f"filters depth_multiplier {_CONVOLUTION}",
        "DepthwiseConv*": f"depth_multiplier {_CONVOLUTION}",
        "MaxPooling2D MaxPooling3D AveragePooling2D AveragePooling3D": "data_format",
        "GlobalMaxPooling2D GlobalMaxPooling3D GlobalAveragePooling2D GlobalAveragePooling3D": "data_format",
        "AdaptiveMaxPooling* AdaptiveAveragePooling*": "data_format",
        "ZeroPadding2D ZeroPadding3D Cropping2D Cropping3D UpSampling2D UpSampling3D": "data_format",
        "SimpleRNNCell GRUCell LSTMCell": f"units {_RECURRENT}",
        "SimpleRNN GRU LSTM": f"units go_backwards stateful {_RECURRENT}",
        "ConvLSTM*": f"filters go_backwards stateful {_CONVOLUTION} {_RECURRENT}",
        "RNN": "go_backwards stateful",
        "Dot": "normalize",
        "BatchNormalization BatchNormalizationV1 BatchNormalizationV2 SyncBatchNormalization": "momentum center scale",
        "LayerNormalization GroupNormalization": "center scale",
        "Rescaling": "offset",
        "CutMix RandomContrast RandomGrayscale RandomPerspective": "factor",
        "AugMix RandAugment RandomBrightness RandomColorDegeneration RandomElasticTransform RandomErasing "
        "RandomGaussianBlur RandomHue RandomInvert RandomPosterization RandomSaturation RandomSharpness": (
            "factor value_range"
        ),
        "MixUp": "alpha",
        "RandomColorJitter": "value_range brightness_factor contrast_factor saturation_factor hue_factor",
        "RandomFlip": "mode",
        "RandomHeight RandomWidth RandomRotation": "factor interpolation",
        "RandomShear": "x_factor y_factor",
        "RandomTranslation RandomZoom": "height_factor width_factor",
    }
)
_WRITTEN_SINCE_2_3 = _expand_table(
    {"ReLU": "negative_slope threshold", "Flatten GlobalMaxPooling1D GlobalAveragePooling1D": "data_format"}
)
_WRITTEN_BY_KERAS_2 = _expand_table({"LeakyReLU ELU": "alpha"})
_WRITTEN_BY_KERAS_3 = _expand_table({"LeakyReLU": "negative_slope"})

# Keys of built-in features that no importer implements, and that are therefore accepted only as None or False.
_UNSUPPORTED_FEATURES = _expand_table(
    {
        "Dense EinsumDense Embedding": "quantization_config gptq_unpacked_column_size",
        "MultiHeadAttention": "softmax_robust_masking",
        "CategoryEncoding Discretization IntegerLookup": "sparse idf_weights salt",
        "BatchNormalization BatchNormalizationV1 BatchNormalizationV2 SyncBatchNormalization": "virtual_batch_size",
        "RNN SimpleRNN GRU LSTM ConvLSTM* Bidirectional": "num_constants",
    }
)


def find_missing_keys(class_name: str, config: Mapping[str, Any], version: Version) -> set[str]:
    """Return the keys that the built-in `class_name` of Keras `version` always writes, and that `config` lacks."""
    tables = [_ALWAYS_WRITTEN, _WRITTEN_BY_KERAS_3 if version >= (3, 0) else _WRITTEN_BY_KERAS_2]
    if version >= (2, 3):
        tables.append(_WRITTEN_SINCE_2_3)
    return {key for table in tables for key in table.get(class_name, ()) if key not in config}


def is_possible_builtin_key(class_name: str, key: str, version: Version) -> bool:
    """Return whether the built-in `class_name` of Keras `version` may write `key`, which its importer does not read."""
    return version > _LATEST_VERSION or key in _UNSUPPORTED_FEATURES.get(class_name, ())
