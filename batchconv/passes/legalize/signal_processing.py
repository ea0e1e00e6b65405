"""AudioSpectrogram, Mfcc and Fourier transforms as real-valued builtins."""

import math

import numpy as np

from batchconv.builder import Builder
from batchconv.decompositions import audio
from batchconv.decompositions.complex_numbers import Parts, join, match_parts
from batchconv.decompositions.fft import emit_real_valued_rfft
from batchconv.ir import Node
from batchconv.ir.types import F32
from batchconv.ops.audio import AudioSpectrogram, Mfcc
from batchconv.ops.complex import COMPLEX_ABS, Rfft2D
from batchconv.ops.elementwise import SQRT, SQUARE
from batchconv.passes.legalize.missing_ops import get_static_shape, needs_lowering
from batchconv.passes.rewriter import rewrite_rule


def _emit_squared_magnitude(b: Builder, z: Parts) -> Node:
    return b.add(b.emit(SQUARE, z[0]), b.emit(SQUARE, z[1]))


@rewrite_rule(AudioSpectrogram)
def decompose_spectrogram(b: Builder, node: Node) -> Node | None:
    op, (x,) = node.op, node.inputs
    assert isinstance(op, AudioSpectrogram)
    if 0 in node.shape or not needs_lowering(b, node):
        return None
    channel_count, frame_count, _ = get_static_shape(node)
    # Gathering blocks instead of samples keeps the index table small.
    block_size = math.gcd(op.window_size, op.stride)
    indices = np.arange(frame_count)[:, None] * (op.stride // block_size) + np.arange(op.window_size // block_size)
    samples = b.narrow(x, 0, 0, (frame_count - 1) * op.stride + op.window_size)
    blocks = b.reshape(b.transpose(samples, (1, 0)), [channel_count, -1, block_size])
    frames = b.reshape(b.gather(blocks, indices.ravel().tolist(), 1), [channel_count, frame_count, op.window_size])
    windowed = b.mul(frames, b.const(op.compute_window(np), F32))
    power = _emit_squared_magnitude(b, emit_real_valued_rfft(b, windowed, [op.fft_length]))
    return power if op.magnitude_squared else b.emit(SQRT, power)


@rewrite_rule(Mfcc)
def decompose_mfcc(b: Builder, node: Node) -> Node | None:
    assert isinstance(node.op, Mfcc)
    spectrogram, sample_rate = node.inputs
    if not needs_lowering(b, node):
        return None
    return audio.emit_mfcc(b, node.op, spectrogram, get_static_shape(spectrogram)[2], sample_rate)


@rewrite_rule(Rfft2D)
def decompose_rfft(b: Builder, node: Node) -> Node | None:
    x, lengths = node.inputs
    if lengths.ints is None or not needs_lowering(b, node):
        return None
    if lengths.ints[0] == x.shape[-2] == 1:
        return join(b, *emit_real_valued_rfft(b, x, lengths.ints[1:]))
    return join(b, *emit_real_valued_rfft(b, x, lengths.ints))


@rewrite_rule(COMPLEX_ABS)
def decompose_complex_abs(b: Builder, node: Node) -> Node | None:
    if not needs_lowering(b, node) or (parts := match_parts(b, node.inputs[0])) is None:
        return None
    return b.emit(SQRT, _emit_squared_magnitude(b, parts))
