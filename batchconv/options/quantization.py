"""Options that choose how a model is quantized."""

from collections.abc import Mapping, Sequence
from typing import Any

from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.options.field import option, split_names

WEIGHT_MODES = ("float16", "dynamic", "int4")
INTEGER_MODES = ("int8", "int16x8", "uint8")
INTERFACE_TYPES = ("float32", "int8", "uint8", "int16")


def _parse_pair(text: str) -> tuple[float, float]:
    try:
        first, second = map(float, split_names(text))
    except ValueError:
        raise ValueError(f"{text!r} is not two numbers separated by a comma") from None
    return first, second


def _parse_named_pair(text: str) -> dict[str, tuple[float, float]]:
    name, _, numbers = text.rpartition("=")
    if not name:
        raise ValueError(f"{text!r} is not of the form NAME=127.5,127.5")
    return {name: _parse_pair(numbers)}


@fast_dataclass(kw_only=True)
class QuantizationOptions:
    quantize: str | None = option(
        None, "quantize the weights, or the weights and activations", choices=WEIGHT_MODES + INTEGER_MODES
    )
    calibration: Any = option(
        None,
        "representative inputs: a directory of images, WAV or .npy files, or an .npz, .npy, CSV or TFRecord file",
        metavar="PATH",
    )
    input_type: str | None = option(None, "the dtype of float inputs", choices=INTERFACE_TYPES)
    output_type: str | None = option(None, "the dtype of float outputs", choices=INTERFACE_TYPES)
    per_channel: bool = option(True, "give each weight tensor one scale, not one for each channel")
    keep_float: Sequence[str] | None = option(
        None, "layers not to quantize: node names, scopes or * patterns", metavar="A,B", parse=split_names, repeats=True
    )
    input_stats: Mapping[str, Sequence[float]] | None = option(
        None,
        "how an input is quantized: real = (stored - MEAN) / STD",
        metavar="NAME=MEAN,STD",
        parse=_parse_named_pair,
        repeats=True,
    )
    default_range: Sequence[float] | None = option(
        None,
        "for experiments: the range of tensors without a calibrated or trained one",
        metavar="MIN,MAX",
        parse=_parse_pair,
    )
    accuracy_guard: bool = option(
        True, "do not measure accuracy, keep layers in higher precision, or fail below --accuracy-floor"
    )
    accuracy_floor: float = option(
        20.0, "the signal-to-noise ratio below which an output fails the conversion", metavar="DB", parse=float
    )
    integers_only: bool = option(False, "fail, and name the layers, if any would compute in floats")
    block_size: int = option(32, "how many int4 weights share a scale; a multiple of 32", metavar="N", parse=int)
