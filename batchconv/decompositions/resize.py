"""Resizing images. Filters that LiteRT lacks become a gather and a weighted sum along each axis.

The indices and weights are themselves computed by ops, so they fold where sizes are known and work where they are not.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from batchconv.builder.array_builder import Builder, Operand, Size
from batchconv.decompositions.special_functions import evaluate_polynomial, round_away
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.types import F16, F32, I8, I16, I32, U8
from batchconv.ops import elementwise as ops
from batchconv.ops.common import require_rank
from batchconv.ops.reduce import SUM
from batchconv.ops.resize import ResizeBilinear, ResizeNearestNeighbor

Kernel = Callable[[Builder, Node], Node]  # the weight at a distance, which is not negative
Taps = tuple[Node, Node]  # float positions in the source and their weights, both [new length, taps]

_BICUBIC_STEPS = 1024  # TensorFlow reads its weights from a table of this size
_MIN_WEIGHT_SUM = 1000 * float(np.finfo(F32).tiny)


def as_float(b: Builder, size: Size) -> Node:
    return b.cast(b.to_scalar(size), F32)


def emit_float_range(b: Builder, length: Size) -> Node:
    """Return the float32 vector 0, 1, ..., `length` - 1."""
    return b.cast(b.arange(length), F32)


def _select_if_less(b: Builder, x: Node, limit: float, then: Operand, otherwise: Operand = 0) -> Node:
    return b.select(b.binary(ops.LESS, x, limit), then if isinstance(then, Node) else b.const(then, F32), otherwise)


def _create_cubic_kernel(near: Sequence[float], far: Sequence[float]) -> Kernel:
    return lambda b, x: _select_if_less(
        b, x, 1, evaluate_polynomial(b, x, near), _select_if_less(b, x, 2, evaluate_polynomial(b, x, far))
    )


def _create_keys_kernel(a: float) -> Kernel:
    return _create_cubic_kernel((a + 2, -a - 3, 0, 1), (a, -5 * a, 8 * a, -4 * a))


def _create_lanczos_kernel(radius: int) -> Kernel:
    def compute_weights(b: Builder, x: Node) -> Node:
        angle = b.mul(b.maximum(x, 1e-3), math.pi)
        sines = b.mul(b.emit(ops.SIN, angle), b.emit(ops.SIN, b.div(angle, radius)))
        return _select_if_less(
            b, x, 1e-3, 1, _select_if_less(b, x, radius, b.div(b.mul(sines, radius), b.mul(angle, angle)))
        )

    return compute_weights


_KERNELS: dict[str, tuple[float, Kernel]] = {  # with the radius beyond which each is zero
    "box": (1, lambda b, x: b.mul(b.add(b.emit(ops.SIGN, b.sub(0.5, x)), 1), 0.5)),
    "triangle": (1, lambda b, x: b.maximum(b.sub(1, x), 0)),
    "gaussian": (1.5, lambda b, x: _select_if_less(b, x, 1.5, b.emit(ops.EXP, b.mul(b.mul(x, x), -2)))),
    "keyscubic": (2, _create_keys_kernel(-0.5)),
    "mitchellcubic": (2, _create_cubic_kernel((7 / 6, -2, 0, 8 / 9), (-7 / 18, 2, -10 / 3, 16 / 9))),
    "lanczos1": (1, _create_lanczos_kernel(1)),
    "lanczos3": (3, _create_lanczos_kernel(3)),
    "lanczos5": (5, _create_lanczos_kernel(5)),
}


def get_height_and_width(b: Builder, size: Node | Sequence[Size]) -> list[Size]:
    lengths = b.unpack_sizes(size, "size") if isinstance(size, Node) else list(size)
    if len(lengths) != 2 or any(isinstance(n, int) and n < 1 for n in lengths):
        raise DiagnosticError(f"size must be a positive height and width; got {lengths}")
    return lengths


def _compute_step(b: Builder, input_length: Size, output_length: Size, align_corners: bool) -> Node:
    """Return the distance between output pixels, in input pixels."""
    source, target = as_float(b, input_length), as_float(b, output_length)
    if not align_corners:
        return b.div(source, target)
    inset = b.minimum(b.sub(b.minimum(source, target), 1), 1)
    return b.div(b.sub(source, inset), b.sub(target, inset))


def _emit_range_from(b: Builder, first: Node, count: Size) -> Node:
    return b.add(first, emit_float_range(b, count))


def _to_size(b: Builder, x: Node) -> Size:
    return b.cast(x, I32) if x.scalar is None else int(x.scalar)


def _normalize_weights(b: Builder, weights: Node) -> Node:
    total = b.reduce(SUM, weights, [1], keep_dims=True)
    return b.div(weights, _select_if_less(b, b.emit(ops.ABS, total), _MIN_WEIGHT_SUM, math.inf, total))


def _resample(
    b: Builder, x: Node, size: Node | Sequence[Size], compute_taps: Callable[[int, Size, Size, Node], Taps]
) -> Node:
    """Resample both spatial axes.

    `compute_taps` receives the axis, its input and output lengths, and a column of output indices.
    """
    require_rank(x, 4, "input")
    x = b.cast(x, F32)
    for axis, output_length in enumerate(get_height_and_width(b, size)):
        input_length = b.get_dim(x, axis + 1)
        positions, weights = compute_taps(
            axis, input_length, output_length, b.expand_dims(emit_float_range(b, output_length), 1)
        )
        indices = b.cast(b.clamp(positions, 0, b.sub(as_float(b, input_length), 1)), I32)
        terms = b.mul(b.gather(x, indices, axis + 1), b.expand_dims(weights, *range(2, 4 - axis)))
        x = b.reduce(SUM, terms, [axis + 2])
    return x


def resize_bicubic(b: Builder, x: Node, size: Node | Sequence[Size], align_corners: bool, half_pixel: bool) -> Node:
    def compute_taps(_: int, input_length: Size, output_length: Size, pixels: Node) -> Taps:
        step = _compute_step(b, input_length, output_length, align_corners)
        coordinates = b.sub(b.mul(b.add(pixels, 0.5), step), 0.5) if half_pixel else b.mul(pixels, step)
        integer_part = b.emit(ops.FLOOR, coordinates)
        fraction = b.div(b.emit(ops.ROUND, b.mul(b.sub(coordinates, integer_part), _BICUBIC_STEPS)), _BICUBIC_STEPS)
        offsets = b.const([-1, 0, 1, 2], F32)
        positions, distances = b.add(integer_part, offsets), b.emit(ops.ABS, b.sub(fraction, offsets))
        if not half_pixel:
            return positions, _create_keys_kernel(-0.75)(b, distances)
        inside = b.is_in_range(positions, 0, b.sub(as_float(b, input_length), 1))
        return positions, _normalize_weights(b, b.select(inside, _create_keys_kernel(-0.5)(b, distances), 0))

    return _resample(b, x, size, compute_taps)


def resize_area(b: Builder, x: Node, size: Node | Sequence[Size], align_corners: bool) -> Node:
    def compute_taps(_: int, input_length: Size, output_length: Size, pixels: Node) -> Taps:
        step = _compute_step(b, input_length, output_length, align_corners)
        start, stop = b.mul(pixels, step), b.mul(b.add(pixels, 1), step)
        positions = _emit_range_from(b, b.emit(ops.FLOOR, start), _to_size(b, b.add(b.emit(ops.CEIL, step), 1)))
        overlap = b.sub(b.minimum(b.add(positions, 1), stop), b.maximum(positions, start))
        return positions, b.div(b.maximum(overlap, 0), step)

    return _resample(b, x, size, compute_taps)


def scale_and_translate(
    b: Builder, x: Node, size: Node | Sequence[Size], scale: Node, translation: Node, kernel: str, antialias: bool
) -> Node:
    if kernel not in _KERNELS:
        raise DiagnosticError(f"the kernel {kernel!r} is unknown")
    radius, compute_weights = _KERNELS[kernel]

    def compute_taps(axis: int, input_length: Size, _: Size, pixels: Node) -> Taps:
        if (factor := b.index(scale, 0, axis)).scalar is not None and not factor.scalar > 0:
            raise DiagnosticError(f"scale must be positive; got {factor.scalar}")
        step, length = b.div(1, factor), as_float(b, input_length)
        stretch = b.maximum(step, 1) if antialias else b.const(1, F32)
        coordinates = b.sub(b.mul(b.add(pixels, 0.5), step), b.mul(step, b.index(translation, 0, axis)))
        support = b.mul(stretch, radius)
        first = b.maximum(b.emit(ops.CEIL, b.sub(b.sub(coordinates, support), 0.5)), 0)
        positions = _emit_range_from(
            b, first, _to_size(b, b.minimum(b.add(b.emit(ops.FLOOR, b.mul(support, 2)), 1), length))
        )
        weights = compute_weights(
            b, b.emit(ops.ABS, b.mul(b.sub(b.add(positions, 0.5), coordinates), b.div(1, stretch)))
        )
        used = b.emit(ops.LOGICAL_AND, b.binary(ops.LESS, positions, length), b.is_in_range(coordinates, 0, length))
        return positions, _normalize_weights(b, b.select(used, weights, 0))

    return _resample(b, x, size, compute_taps)


def resize_nearest(b: Builder, x: Node, size: Node | Sequence[Size], align_corners: bool, half_pixel: bool) -> Node:
    op = ResizeNearestNeighbor(align_corners, half_pixel)
    builtin = b.emit(op, x, b.to_vector(size))
    if x.dtype in (F32, F16, I16) or (x.dtype in (U8, I8) and op.is_8_bit_kernel_exact(x, builtin)):
        return builtin
    for axis, output_length in enumerate(get_height_and_width(b, size), 1):
        input_length = b.get_dim(x, axis)
        coordinates = b.mul(
            b.add(emit_float_range(b, output_length), 0.5 * half_pixel),
            _compute_step(b, input_length, output_length, align_corners),
        )
        coordinates = round_away(b, coordinates) if align_corners else b.emit(ops.FLOOR, coordinates)
        x = b.gather(x, b.cast(b.minimum(coordinates, b.sub(as_float(b, input_length), 1)), I32), axis)
    return x


def resize(b: Builder, x: Node, size: Node | Sequence[Size], method: str, antialias: bool = False) -> Node:
    """`tf.image.resize`. The result is float32, except that "nearest" keeps the dtype."""
    if method == "nearest":
        return resize_nearest(b, x, size, False, True)
    if method == "area":
        return resize_area(b, x, size, False)
    if method == "bilinear" and not antialias:
        return b.emit(ResizeBilinear(half_pixel_centers=True), b.cast(x, F32), b.to_vector(size))
    if method == "bicubic" and not antialias:
        return resize_bicubic(b, x, size, False, True)
    require_rank(x, 4, "input")
    scale = b.div(b.cast(b.to_vector(size), F32), b.cast(b.to_vector(b.get_dims(x)[1:3]), F32))
    kernel = {"bilinear": "triangle", "bicubic": "keyscubic"}.get(method, method)
    return scale_and_translate(b, x, size, scale, b.const([0, 0], F32), kernel, antialias)
