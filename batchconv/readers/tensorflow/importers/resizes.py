"""Resizes."""

from batchconv.builder import Builder
from batchconv.decompositions import resize
from batchconv.ir import Node
from batchconv.ir.types import F32
from batchconv.ops.resize import ResizeBilinear
from batchconv.readers.tensorflow.registry import importer


@importer("ResizeBilinear")
def resize_bilinear(
    b: Builder, x: Node, size: Node, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Node:
    return b.emit(ResizeBilinear(align_corners, half_pixel_centers), b.cast(x, F32), b.to_int32(size))


@importer("ResizeNearestNeighbor")
def resize_nearest(
    b: Builder, x: Node, size: Node, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Node:
    return resize.resize_nearest(b, x, size, align_corners, half_pixel_centers)


@importer("ResizeBicubic")
def resize_bicubic(
    b: Builder, x: Node, size: Node, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Node:
    return resize.resize_bicubic(b, x, size, align_corners, half_pixel_centers)


@importer("ResizeArea")
def resize_area(b: Builder, x: Node, size: Node, *, align_corners: bool = False) -> Node:
    return resize.resize_area(b, x, size, align_corners)


@importer("ScaleAndTranslate")
def scale_and_translate(
    b: Builder, x: Node, size: Node, scale: Node, shift: Node, *, kernel_type: str = "lanczos3", antialias: bool = True
) -> Node:
    return resize.scale_and_translate(b, x, size, scale, shift, kernel_type.lower(), antialias)
