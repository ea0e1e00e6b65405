"""Parsing of the data format and padding attributes of convolutions and pools."""

from batchconv.decompositions.convolutions import Ints, Margins
from batchconv.diagnostics import DiagnosticError
from batchconv.ops.windows import Padding

_FORMATS = frozenset({"NWC", "NCW", "NHWC", "NCHW", "NDHWC", "NCDHW"})


def is_channels_first(data_format: str) -> bool:
    if data_format not in _FORMATS:
        raise DiagnosticError(f"the data format {data_format!r} is not supported")
    return data_format.startswith("NC")


def get_spatial_values(values: Ints, data_format: str, role: str, neutral: int = 1) -> Ints:
    """Return the spatial entries of the per-axis attribute `values`. Batch and channel entries must equal `neutral`."""
    spatial_values = values[2:] if is_channels_first(data_format) else values[1:-1]
    if len(values) != len(data_format) or values[0] != neutral or values[data_format.index("C")] != neutral:
        raise DiagnosticError(
            f"{role} {list(values)} must cover each axis of {data_format}, and be {neutral} for the batch and the "
            "channels"
        )
    return spatial_values


def parse_padding_mode(padding: str) -> Padding:
    if padding not in Padding.__members__:
        raise DiagnosticError(f"the padding {padding!r} is unknown")
    return Padding[padding]


def parse_padding(padding: str, explicit: Ints, data_format: str) -> Margins:
    if padding != "EXPLICIT":
        return parse_padding_mode(padding)
    return list(zip(*(get_spatial_values(explicit[side::2], data_format, "paddings", neutral=0) for side in (0, 1))))
