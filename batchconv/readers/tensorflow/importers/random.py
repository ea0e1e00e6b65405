"""Random number ops, which are sampled at run time."""

from batchconv.builder import Builder
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, Node
from batchconv.ir.types import F16, F32, F64, I64
from batchconv.ops.elementwise import FLOOR
from batchconv.ops.random import Multinomial, RandomNormal, RandomUniform
from batchconv.readers.tensorflow.registry import importer

_MAX_INTEGER_RANGE = 1 << 16  # the largest integer range that 23 random bits sample almost uniformly


@importer("RandomUniform")
def uniform(b: Builder, shape: Node, *, dtype: DType, seed: int = 0, seed2: int = 0) -> Node:
    values = b.emit(RandomUniform(seed, seed2), b.to_int32(shape))
    if dtype not in (F32, F64):  # rounding to half precision could give 1
        steps = 1 << (10 if dtype == F16 else 7)
        values = b.div(b.emit(FLOOR, b.mul(values, steps)), steps)
    return b.cast(values, dtype)


@importer("RandomStandardNormal")
def normal(b: Builder, shape: Node, *, dtype: DType, seed: int = 0, seed2: int = 0) -> Node:
    return b.cast(b.emit(RandomNormal(seed, seed2), b.to_int32(shape)), dtype)


@importer("RandomUniformInt")
def uniform_integers(b: Builder, shape: Node, low: Node, high: Node, *, seed: int = 0, seed2: int = 0) -> Node:
    count = b.sub(high, low).require_int("range")
    if not 0 < count <= _MAX_INTEGER_RANGE:
        raise DiagnosticError(
            f"maxval - minval must be from 1 to {_MAX_INTEGER_RANGE} for LiteRT to sample uniformly; got {count}"
        )
    samples = b.emit(FLOOR, b.mul(b.emit(RandomUniform(seed, seed2), b.to_int32(shape)), count))
    return b.add(b.cast(samples, low.dtype), low)


@importer("Multinomial")
def multinomial(
    b: Builder, logits: Node, count: Node, *, seed: int = 0, seed2: int = 0, output_dtype: DType = I64
) -> Node:
    return b.emit(Multinomial(seed, seed2, output_dtype), b.cast(logits, F32), count)
