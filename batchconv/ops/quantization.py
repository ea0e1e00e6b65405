"""Ops between real numbers and their quantized forms."""

from batchconv.ir import Node, Op, TensorType, frozen_op
from batchconv.ir.options_table import Elements, OptionsTable
from batchconv.ir.traits import ScaleConstraint
from batchconv.ir.types import F32
from batchconv.ops.common import require_dtype
from gpu_kernels import Array, ArrayModule


@frozen_op
class Conversion(Op):
    """Changes only the representation, which the types describe, so `evaluate` is the identity."""

    elementwise = True
    foldable = False

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        return x


@frozen_op
class Quantize(Conversion):
    """The result type cannot be inferred, so it is always declared."""

    name = "QUANTIZE"
    scale_constraint = ScaleConstraint.UNQUANTIZED


@frozen_op
class Dequantize(Conversion):
    name = "DEQUANTIZE"
    scale_constraint = ScaleConstraint.UNQUANTIZED

    def infer(self, x: Node) -> TensorType:
        return TensorType(F32, x.shape)


QUANTIZE, DEQUANTIZE = Quantize(), Dequantize()


@frozen_op
class FakeQuant(Op):
    """Rounds to a multiple of a scale, between `lowest` and `highest` times the scale, as in quantization-aware
    training.

    Parameters are per tensor, or per index along `axis`. The op is never folded, because the quantizer reads it.
    """

    scales: tuple[float, ...]
    lowest: tuple[int, ...]
    highest: tuple[int, ...]
    bits: int = 8
    narrow_range: bool = False
    axis: int = 0  # not negative
    half_to_even: bool = False  # otherwise halves round up
    range: tuple[float, float] | None = None  # as trained, before the zero point was nudged to an integer
    name = "FAKE_QUANT"
    scale_constraint = ScaleConstraint.TRAINED
    options_table = OptionsTable("FakeQuantOptions", range=Elements("min", "max"), bits="numBits")
    decodable = False
    foldable = False
    discontinuous = True

    @property
    def per_channel(self) -> bool:
        return len(self.scales) > 1

    @property
    def is_builtin(self) -> bool:
        return self.range is not None and not (self.per_channel or self.narrow_range or self.half_to_even)

    def infer(self, x: Node) -> TensorType:
        require_dtype(x, [F32], "input")
        return x.type

    def get_parameter_arrays(self, xp: ArrayModule, rank: int) -> list[Array]:
        """Return the scales and the minimum and maximum levels, shaped to broadcast against an operand of `rank`."""
        shape = (-1, *[1] * (rank - self.axis - 1)) if self.per_channel else ()
        return [xp.asarray(values, F32).reshape(shape) for values in (self.scales, self.lowest, self.highest)]

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        scales, lowest, highest = self.get_parameter_arrays(xp, x.ndim)
        levels = xp.clip(x / scales, lowest, highest)
        return (xp.rint(levels) if self.half_to_even else xp.floor(levels + 0.5)) * scales
