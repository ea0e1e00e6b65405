"""Decoding, resizing and normalizing images for an input."""

from typing import IO

import numpy as np

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.image_layout import ImageLayout, infer_image_layout
from batchconv.ir.types import FLOATS, U8
from batchconv.options import Options
from batchconv.options.application import NORMALIZE_HINT, Normalization
from gpu_kernels import HostArray

IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def decode_image(file: str | IO[bytes], name: str, node: Node, options: Options) -> HostArray:
    """Return the image in `file` as a value of the input `node`."""
    from PIL import Image, ImageOps

    if (layout := infer_image_layout(node.type)) is None:
        raise DiagnosticError(
            f"the sample is an image, and input {name!r} takes {node.type}",
            "An image input has a shape such as [1, height, width, 3]. Set it with --input-shape, or give arrays.",
        )
    try:
        with Image.open(file, formats=IMAGE_FORMATS) as stored:
            image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # `convert` would clip 16-bit grayscale to 255
            image = Image.fromarray((np.asarray(image) >> 8).astype(U8))
        size = layout.width or image.width, layout.height or image.height
        image = image.convert(_MODES[layout.channel_count]).resize(size, Image.Resampling.BILINEAR)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DiagnosticError(f"cannot decode the image: {error}") from error
    pixels = np.atleast_3d(np.asarray(image))[None].repeat(layout.batch_size, 0)
    pixels = {"NHWC": pixels, "NCHW": pixels.transpose(0, 3, 1, 2), "HWC": pixels[0], "NHW": pixels[..., 0]}[
        layout.axes
    ]
    return _normalize_pixels(pixels, node, layout, options) if node.dtype in FLOATS else pixels


def normalize_pixel_array(array: HostArray, node: Node, options: Options) -> HostArray:
    """Return `array`, normalized if it holds uint8 pixels for the float image input `node`."""
    if array.dtype == U8 and node.dtype in FLOATS and (layout := infer_image_layout(node.type)):
        is_matching = array.ndim == node.rank and (
            "C" not in layout.axes or array.shape[layout.axes.index("C")] == layout.channel_count
        )
        if is_matching:
            return _normalize_pixels(array, node, layout, options)
    return array


def _normalize_pixels(pixels: HostArray, node: Node, layout: ImageLayout, options: Options) -> HostArray:
    if options.normalize is None:
        raise DiagnosticError(
            f"the sample has uint8 pixels, and normalize is not set for the input {node.type}", NORMALIZE_HINT
        )
    shape = (-1, 1, 1) if layout.axes == "NCHW" else (-1,)
    normalization = Normalization.from_option(options.normalize, layout.channel_count)
    mean, std = (np.array(values, np.float32).reshape(shape) for values in normalization)
    return np.ascontiguousarray((pixels - mean) / std, node.dtype)
