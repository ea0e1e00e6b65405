"""Image cropping and resizing, which preprocessing layers and `keras.ops.image` share."""

from batchconv.builder import Builder, Size
from batchconv.decompositions.resize import resize
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ops import elementwise as ops
from batchconv.ops.common import require_rank
from batchconv.readers.keras.formulas import is_channels_first


def get_image_size(x: Node) -> tuple[int, int]:
    _, height, width, _ = x.shape
    if not isinstance(height, int) or not isinstance(width, int):
        raise DiagnosticError(
            f"the height and width of the input must be static; got {x.type}", "Specify them with --input-shape."
        )
    return height, width


def crop_center(b: Builder, x: Node, height: int, width: int) -> Node:
    starts: list[Size] = []
    for length, crop_length in zip(b.get_dims(x)[1:], (height, width)):
        starts.append(
            (length - crop_length) // 2
            if isinstance(length, int)
            else b.binary(ops.FLOOR_DIV, b.sub(length, crop_length), 2)
        )
    return b.slice(x, [0, *starts, 0], [-1, height, width, -1])


def _crop_to_aspect_ratio(b: Builder, x: Node, height: int, width: int) -> Node:
    input_height, input_width = get_image_size(x)
    return crop_center(
        b,
        x,
        max(min(input_height, input_width * height // width), 1),
        max(min(input_width, input_height * width // height), 1),
    )


def _pad_to_aspect_ratio(b: Builder, x: Node, height: int, width: int, value: float) -> Node:
    input_height, input_width = get_image_size(x)
    rows, columns = (
        max(input_width * height // width - input_height, 0) // 2,
        max(input_height * width // height - input_width, 0) // 2,
    )
    return b.pad(x, [(0, 0), (rows, rows), (columns, columns), (0, 0)], value)


def resize_image(
    b: Builder,
    x: Node,
    size: list[int],
    interpolation: str = "bilinear",
    antialias: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    fill_mode: str = "constant",
    fill_value: float = 0,
    data_format: str | None = None,
) -> Node:
    """Resize `x` to `size`, as `keras.ops.image.resize` does."""
    require_rank(x, 4, "input")
    height, width = size

    def compute(x: Node) -> Node:
        if crop_to_aspect_ratio:
            x = _crop_to_aspect_ratio(b, x, height, width)
        elif pad_to_aspect_ratio:
            if fill_mode != "constant":
                raise DiagnosticError(f"the fill mode {fill_mode!r} is not supported")
            x = _pad_to_aspect_ratio(b, x, height, width, fill_value)
        return resize(b, x, [height, width], interpolation, antialias)

    return b.apply_channels_last(x, is_channels_first(data_format), compute)
