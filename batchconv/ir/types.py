"""Element types, which are NumPy's, and tensor types."""

from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from batchconv.ir.dims import Shape

type DType = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
I4: DType = np.dtype(ml_dtypes.int4)
I8: DType = np.dtype(np.int8)
I16: DType = np.dtype(np.int16)
I32: DType = np.dtype(np.int32)
I64: DType = np.dtype(np.int64)
U8: DType = np.dtype(np.uint8)
U16: DType = np.dtype(np.uint16)
U32: DType = np.dtype(np.uint32)
U64: DType = np.dtype(np.uint64)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
F16: DType = np.dtype(np.float16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)
C64: DType = np.dtype(np.complex64)
C128: DType = np.dtype(np.complex128)
STRING: DType = np.dtype(object)  # each element is `bytes`
RESOURCE: DType = np.dtype([("resource", np.int32)])
VARIANT: DType = np.dtype([("variant", np.int32)])
RESULTS: DType = np.dtype([("results", np.int32)])  # marks the type of an op with several results, or none

FLOATS = frozenset({BF16, F16, F32, F64})
INDEX_TYPES = frozenset({I32, I64})


@cache  # NumPy recomputes `dtype.name` on every access
def get_dtype_name(dtype: DType) -> str:
    return "string" if dtype == STRING else dtype.names[0] if dtype.names else dtype.name


def narrow_int64_array(array: np.ndarray[Any, Any], dtype: DType) -> np.ndarray[Any, Any]:
    """Return an int64 `array` as int32 if that is `dtype` and exact, since a target may have narrowed an input."""
    is_exact = (array.dtype, dtype) == (I64, I32) and np.array_equal(array.astype(I32), array)
    return array.astype(I32) if is_exact else array


class QuantizationParameters(NamedTuple):
    """real = scale * (stored - zero_point), with one pair for the tensor or one for each index along `axis`."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int = 0
    narrow_range: bool = False
    range: tuple[float, float] | None = None  # the real minimum and maximum that the parameters were chosen for
    # Blockwise weights have no zero points, and one float16 scale per `block_size` elements of the last axis.
    block_size: int = 0
    block_scales: np.ndarray[Any, Any] | None = None

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, QuantizationParameters)
            and self[:-1] == other[:-1]
            and self.block_scales is other.block_scales
        )

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self[:-1])


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape
    quant: QuantizationParameters | None = None
    ranked: bool = True  # if false, `shape` is empty and has no meaning
    results: tuple["TensorType", ...] = ()

    @staticmethod
    def from_results(*results: "TensorType") -> "TensorType":
        return TensorType(RESULTS, (), results=results)

    def replace_shape(self, shape: Shape) -> "TensorType":
        """Return a type with `shape` and the same dtype and quantization parameters."""
        return TensorType(self.dtype, shape, self.quant)

    def __str__(self) -> str:
        return get_dtype_name(self.dtype) + (str(list(self.shape)) if self.ranked else " of unknown rank")
