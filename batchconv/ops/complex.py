"""The builtins for complex numbers."""

from dataclasses import field

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node, Op, SymbolicDim, TensorType, frozen_op
from batchconv.ir.dims import derive
from batchconv.ir.traits import ScaleConstraint
from batchconv.ir.types import C64, C128, F32, F64, I32
from batchconv.ops.common import as_length, require_dtype, to_ints
from gpu_kernels import Array, ArrayModule

PART_TYPES = {C64: F32, C128: F64}


@frozen_op
class ComplexToReal(Op):
    name: str
    function: str = field(compare=False)  # NumPy's name for it
    scale_constraint = ScaleConstraint.UNQUANTIZED
    elementwise = True

    def infer(self, z: Node) -> TensorType:
        require_dtype(z, list(PART_TYPES), "operand")
        return TensorType(PART_TYPES[z.dtype], z.shape)

    def evaluate(self, xp: ArrayModule, z: Array) -> Array:
        return getattr(xp, self.function)(z)


REAL = ComplexToReal("REAL", "real")
IMAG = ComplexToReal("IMAG", "imag")
COMPLEX_ABS = ComplexToReal("COMPLEX_ABS", "abs")


@frozen_op
class Rfft2D(Op):
    """Truncates or pads the last two axes to `lengths`, which the runtime requires to be powers of two."""

    name = "RFFT2D"
    scale_constraint = ScaleConstraint.UNQUANTIZED

    def infer(self, x: Node, lengths: Node) -> TensorType:
        require_dtype(lengths, [I32], "fft_length")
        if x.rank < 2 or len(fft_lengths := lengths.get_elements("fft_length")) != 2:
            raise DiagnosticError(
                f"input must have at least 2 axes and fft_length 2 elements; got {x.type} and {lengths.type}"
            )
        height, width = map(as_length, fft_lengths)
        bins = derive("bins", width) if isinstance(width, SymbolicDim) else width // 2 + 1
        return TensorType(C64, (*x.shape[:-2], height, bins))

    def evaluate(self, xp: ArrayModule, x: Array, lengths: Array) -> Array:
        return xp.fft.rfft2(x.astype(F64), to_ints(lengths))
