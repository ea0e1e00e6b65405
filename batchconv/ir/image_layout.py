"""Recognition of tensors that hold an image, by their shape."""

from typing import NamedTuple

from batchconv.ir.types import TensorType

_CHANNEL_COUNTS = (1, 3, 4)


class ImageLayout(NamedTuple):
    axes: str  # "NHWC", "NCHW", "HWC" or "NHW"
    height: int | None  # None if unknown
    width: int | None
    channel_count: int
    batch_size: int


def infer_image_layout(type: TensorType) -> ImageLayout | None:
    shape = [dim if isinstance(dim, int) else None for dim in type.shape]
    match shape:
        case [_, _, _, channel_count] if channel_count in _CHANNEL_COUNTS:
            axes = "NHWC"
        case [_, channel_count, _, _] if channel_count in _CHANNEL_COUNTS:
            axes = "NCHW"
        case [height, _, 1 | 3] if height != 1:
            axes = "HWC"
        case [None | 1, _, width] if width not in _CHANNEL_COUNTS:
            axes = "NHW"
        case _:
            return None
    dims = dict(zip(axes, shape))
    return ImageLayout(axes, dims["H"], dims["W"], dims.get("C") or 1, dims.get("N") or 1)
