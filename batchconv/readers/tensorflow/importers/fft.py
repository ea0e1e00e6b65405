"""Fourier transforms."""

from collections.abc import Sequence

from batchconv.builder import Builder, Size
from batchconv.decompositions import fft
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.dims import normalize_axis
from batchconv.readers.tensorflow.registry import importer


def _parse_fft_lengths(b: Builder, x: Node, lengths: Node, count: int) -> list[Size]:
    sizes = b.unpack_sizes(lengths, "fft_length")
    if not len(sizes) == count <= x.rank or any(isinstance(n, int) and n < 1 for n in sizes):
        raise DiagnosticError(f"fft_length must be {count} positive lengths for axes of {x.type}")
    return sizes


def _emit_transform(b: Builder, kind: str, x: Node, lengths: Sequence[Size]) -> Node:
    if kind == "RFFT":
        return fft.emit_rfft(b, x, lengths)
    if kind == "IRFFT":
        return fft.emit_irfft(b, x, lengths)
    return fft.emit_fft(b, x, lengths, inverse=kind == "IFFT")


def _register_transform(kind: str, count: int) -> None:
    op = kind + (f"{count}D" if count > 1 else "")

    @importer(op, *[] if "R" in kind else [f"Batch{op}"])
    def transform(b: Builder, x: Node, fft_length: Node | None = None) -> Node:
        lengths = b.to_vector(b.get_dims(x)[-count:]) if fft_length is None else fft_length
        return _emit_transform(b, kind, x, _parse_fft_lengths(b, x, lengths, count))


def _register_any_axes(kind: str) -> None:
    @importer(f"{kind}ND")
    def transform(b: Builder, x: Node, fft_length: Node, axes: Node) -> Node:
        transform_axes = [normalize_axis(axis, x.rank) for axis in axes.require_ints("axes")]
        permutation = [axis for axis in range(x.rank) if axis not in transform_axes] + transform_axes
        y = _emit_transform(
            b, kind, b.transpose(x, permutation), _parse_fft_lengths(b, x, fft_length, len(transform_axes))
        )
        return b.transpose(y, [permutation.index(axis) for axis in range(x.rank)])


for _kind in ("FFT", "IFFT", "RFFT", "IRFFT"):
    _register_any_axes(_kind)
    for _count in (1, 2, 3):
        _register_transform(_kind, _count)
