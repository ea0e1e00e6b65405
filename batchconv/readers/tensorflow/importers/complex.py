"""Construction and components of complex numbers. The passes lower complex arithmetic."""

from batchconv.builder import Builder
from batchconv.decompositions.complex_numbers import conjugate, get_real_and_imaginary, join
from batchconv.ir import Node
from batchconv.ops.complex import COMPLEX_ABS, IMAG, REAL
from batchconv.ops.elementwise import ATAN2
from batchconv.readers.tensorflow.importers.shapes import transpose
from batchconv.readers.tensorflow.registry import importer, register_one_to_one

register_one_to_one(1, {"Real": REAL, "Imag": IMAG, "ComplexAbs": COMPLEX_ABS})
importer("Conj")(conjugate)


@importer("Complex")
def complex_from_parts(b: Builder, real: Node, imaginary: Node) -> Node:
    return join(b, real, imaginary)


@importer("Angle")
def angle(b: Builder, z: Node) -> Node:
    real, imaginary = get_real_and_imaginary(b, z)
    return b.emit(ATAN2, imaginary, real)


@importer("ConjugateTranspose")
def conjugate_transpose(b: Builder, z: Node, permutation: Node) -> Node:
    return transpose(b, conjugate(b, z), permutation)
