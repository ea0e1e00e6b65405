"""Crops and warps, which read images at coordinates that are computed at run time."""

from batchconv.builder import Builder, Operand, Size
from batchconv.decompositions.resize import as_float, emit_float_range, get_height_and_width
from batchconv.decompositions.special_functions import round_away
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.types import F32, F64, I32
from batchconv.ops import elementwise as ops
from batchconv.ops.common import require_rank
from batchconv.ops.narrowing import Narrow
from batchconv.readers.tensorflow.registry import importer


class _Sampler:
    """Reads images at float coordinates, which broadcast to [results, height, width]."""

    def __init__(self, b: Builder, images: Node, batch_indices: Node) -> None:
        """`batch_indices` holds the batch index in `images` of each result."""
        require_rank(images, 4, "input")
        batch, height, width, channels = b.get_dims(images)
        self.b, self._width = b, b.to_scalar(width)
        self.last_row, self.last_column = (b.sub(as_float(b, length), 1) for length in (height, width))
        self._pixels = b.reshape(images, [b.multiply_sizes([batch, height, width]), channels])
        self._first_row = b.expand_dims(b.mul(batch_indices, b.to_scalar(height)), 1, 2)

    def read(self, y: Node, x: Node) -> Node:
        """Gather the pixels at the integral coordinates `y` and `x`, clamped to the image."""
        b = self.b
        # Clamp again as integers, because NaN passes through the float clamp.
        row, column = (
            b.clamp(b.cast(b.clamp(coordinate, 0, last), I32), 0, b.cast(last, I32))
            for coordinate, last in ((y, self.last_row), (x, self.last_column))
        )
        return b.gather(self._pixels, b.add(b.mul(b.add(row, self._first_row), self._width), column))

    def fill_outside(self, values: Node, y: Node, x: Node, fill: Operand) -> Node:
        b = self.b
        inside = b.emit(ops.LOGICAL_AND, b.is_in_range(y, 0, self.last_row), b.is_in_range(x, 0, self.last_column))
        return b.select(b.expand_dims(inside, -1), values, fill)

    def interpolate_bilinear(self, corners: list[list[Node]], y_fraction: Node, x_fraction: Node) -> Node:
        b = self.b
        top, bottom = (b.add(left, b.mul(b.sub(right, left), b.expand_dims(x_fraction, -1))) for left, right in corners)
        return b.add(top, b.mul(b.sub(bottom, top), b.expand_dims(y_fraction, -1)))


@importer("CropAndResize")
def crop_and_resize(
    b: Builder,
    images: Node,
    boxes: Node,
    batch_indices: Node,
    size: Node,
    *,
    method: str = "bilinear",
    extrapolation_value: float = 0.0,
) -> Node:
    require_rank(boxes, 2, "boxes")
    sampler = _Sampler(b, b.cast(images, F32), batch_indices)

    def compute_coordinates(axis: int, count: Size, last: Node) -> Node:
        """Use TensorFlow's order of operations: 1 ULP determines whether an edge is inside the image."""
        start, stop = (b.narrow(boxes, 1, column, column + 1) for column in (axis, axis + 2))
        interval_count = b.sub(as_float(b, count), 1)
        extent = b.mul(b.sub(stop, start), last)
        step = b.div(extent, b.maximum(interval_count, 1))
        coordinates = b.add(b.mul(start, last), b.mul(step, emit_float_range(b, count)))
        center = b.mul(b.mul(b.add(start, stop), 0.5), last)
        if isinstance(count, Node):
            return b.select(b.binary(ops.GREATER, interval_count, 0), coordinates, center)
        return coordinates if count > 1 else center

    height, width = get_height_and_width(b, size)
    y, x = (
        b.expand_dims(compute_coordinates(0, height, sampler.last_row), 2),
        b.expand_dims(compute_coordinates(1, width, sampler.last_column), 1),
    )
    if method == "nearest":
        values = sampler.read(round_away(b, y), round_away(b, x))
    elif method == "bilinear":
        rows, columns = ([b.emit(ops.FLOOR, coordinate), b.emit(ops.CEIL, coordinate)] for coordinate in (y, x))
        corners = [[sampler.read(row, column) for column in columns] for row in rows]
        values = sampler.interpolate_bilinear(corners, b.sub(y, rows[0]), b.sub(x, columns[0]))
    else:
        raise DiagnosticError(f"the method {method!r} is unknown")
    return sampler.fill_outside(values, y, x, extrapolation_value)


def _apply_fill_mode(b: Builder, coordinate: Node, last: Node, mode: str) -> Node:
    length = b.add(last, 1)
    if mode == "CONSTANT":
        return coordinate
    if mode == "REFLECT":  # reflect about -0.5 first, so that a small negative coordinate keeps its precision
        period = b.mul(length, 2)
        coordinate = b.select(b.binary(ops.LESS, coordinate, 0), b.sub(-1, coordinate), coordinate)
        coordinate = b.select(
            b.binary(ops.LESS, coordinate, 0), coordinate, b.binary(ops.FLOOR_MOD, coordinate, period)
        )
        coordinate = b.select(b.binary(ops.LESS, coordinate, length), coordinate, b.sub(b.sub(period, 1), coordinate))
    elif mode == "WRAP":  # TensorFlow counts periods of `length - 1` pixels, but shifts by multiples of `length`
        period_count = b.emit(ops.FLOOR, b.div(b.emit(ops.ABS, coordinate), b.maximum(last, 1)))
        wrapped = b.select(
            b.binary(ops.GREATER, coordinate, last), b.sub(coordinate, b.mul(period_count, length)), coordinate
        )
        coordinate = b.select(
            b.binary(ops.LESS, coordinate, 0), b.add(coordinate, b.mul(b.add(period_count, 1), length)), wrapped
        )
    elif mode != "NEAREST":
        raise DiagnosticError(f"the fill mode {mode!r} is unknown")
    return b.clamp(coordinate, 0, last)


@importer("ImageProjectiveTransform", "ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
def projective_transform(
    b: Builder,
    images: Node,
    transforms: Node,
    size: Node | None = None,
    fill_value: Node | None = None,
    *,
    interpolation: str,
    fill_mode: str = "CONSTANT",
) -> Node:
    require_rank(transforms, 2, "transforms")
    source = images if interpolation == "NEAREST" else b.cast(images, F32)
    if images.dtype == F64 != source.dtype:
        source = b.emit(Narrow(F32), images)
    sampler = _Sampler(b, source, b.arange(b.get_dim(images, 0)))
    fill = b.cast(b.const(0, F32) if fill_value is None else b.cast(fill_value, images.dtype), source.dtype)
    height, width = b.get_dims(images)[1:3] if size is None else get_height_and_width(b, size)
    row_indices, column_indices = b.expand_dims(emit_float_range(b, height), 1), emit_float_range(b, width)
    t = [b.expand_dims(b.narrow(transforms, 1, column, column + 1), 2) for column in range(8)]
    x, y, depth = (
        b.add(b.add(b.mul(column_indices, per_x), b.mul(row_indices, per_y)), offset)
        for per_x, per_y, offset in (t[:3], t[3:6], (t[6], t[7], b.const(1, F32)))
    )
    y = _apply_fill_mode(b, b.div(y, depth), sampler.last_row, fill_mode)
    x = _apply_fill_mode(b, b.div(x, depth), sampler.last_column, fill_mode)

    def read(row: Node, column: Node) -> Node:
        return sampler.fill_outside(sampler.read(row, column), row, column, fill)

    if interpolation == "NEAREST":
        values = read(round_away(b, y), round_away(b, x))
    elif interpolation == "BILINEAR":
        top, left = b.emit(ops.FLOOR, y), b.emit(ops.FLOOR, x)
        corners = [[read(row, column) for column in (left, b.add(left, 1))] for row in (top, b.add(top, 1))]
        values = sampler.interpolate_bilinear(corners, b.sub(y, top), b.sub(x, left))
    else:
        raise DiagnosticError(f"the interpolation {interpolation!r} is unknown")
    return b.cast(b.select(b.expand_dims(b.binary(ops.EQUAL, depth, 0), -1), fill, values), images.dtype)
