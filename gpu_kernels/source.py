"""CUDA source generation for fused elementwise steps and for reductions.

CuPy compiles with flush-to-zero and fused multiply-add, and either would make results differ from NumPy's. So each
step computes in double, which is never flushed, and rounds through inline PTX, which is never flushed or fused.
For +, -, *, / and sqrt, this double rounding gives exactly the correctly rounded float.
"""

from typing import Any, NamedTuple

import numpy as np

from gpu_kernels.lazy_constant import LazyConstant
from gpu_kernels.table import OPERATIONS, REDUCTIONS

DType = np.dtype[Any]

# float16 values are passed as their 16-bit patterns.
C_TYPES: dict[DType, str] = {
    np.dtype(name): c_type
    for name, c_type in {
        "bool": "bool",
        "int8": "signed char",
        "int16": "short",
        "int32": "int",
        "int64": "long long",
        "uint8": "unsigned char",
        "uint16": "unsigned short",
        "uint32": "unsigned int",
        "float16": "unsigned short",
        "float32": "float",
        "float64": "double",
    }.items()
}

PREAMBLE = r"""
#ifdef __CUDA_ARCH__
__device__ inline double from_float32(float x) { double y; asm("cvt.f64.f32 %0, %1;" : "=d"(y) : "f"(x)); return y; }
__device__ inline float to_float32(double x) { float y; asm("cvt.rn.f32.f64 %0, %1;" : "=f"(y) : "d"(x)); return y; }
__device__ inline double from_float16(unsigned short x) {
  double y; asm("cvt.f64.f16 %0, %1;" : "=d"(y) : "h"(x)); return y;
}
__device__ inline unsigned short to_float16(double x) {
  unsigned short y; asm("cvt.rn.f16.f64 %0, %1;" : "=h"(y) : "d"(x)); return y;
}
__device__ inline double not_a_number() { return __longlong_as_double(0x7ff8000000000000LL); }
__device__ inline double infinite() { return __longlong_as_double(0x7ff0000000000000LL); }
#endif
__device__ inline double magnitude(double x) { return fabs(x); }
__device__ inline long long magnitude(long long x) { return x < 0 ? -x : x; }
"""


class StepSignature(NamedTuple):
    operation: str
    dtype: DType
    operand: DType | None
    operand_first: bool


class KernelSignature(NamedTuple):
    """The operations and dtypes that determine an elementwise kernel; the key of the kernel cache."""

    source: DType
    steps: tuple[StepSignature, ...]

    @staticmethod
    def from_constant(constant: LazyConstant) -> "KernelSignature":
        steps = [
            StepSignature(operation, dtype, None if operand is None else operand.dtype, operand_first)
            for operation, dtype, operand, operand_first in constant.steps
        ]
        return KernelSignature(constant.source.dtype, tuple(steps))


def has_kernel(constant: LazyConstant) -> bool:
    dtype = constant.source.dtype
    for step in constant.steps:
        operation = OPERATIONS[step.operation]
        has_mixed_dtypes = step.operand is not None and step.operand.dtype != dtype
        if (
            has_mixed_dtypes
            or dtype not in C_TYPES
            or not operation.cuda
            or not (dtype.kind == "f" or operation.integers)
        ):
            return False
        dtype = step.dtype
    return dtype in C_TYPES


def get_storage_dtype(dtype: DType) -> DType:
    """Return the dtype in which kernel arguments and results of `dtype` are passed."""
    return np.dtype(np.uint16) if dtype == np.float16 else dtype


def _format_widening_cast(name: str, dtype: DType) -> str:
    return f"from_{dtype.name}({name})" if dtype in (np.float16, np.float32) else name


def _format_narrowing_cast(expression: str, operand: DType, dtype: DType) -> str:
    if dtype == np.float16 or (dtype == np.float32 and operand.kind == "f"):
        return f"to_{dtype.name}({expression})"
    if dtype.kind in "iu":
        expression = f"(long long)({expression})"
    return f"({C_TYPES[dtype]})({expression})"


def generate_elementwise_source(signature: KernelSignature) -> dict[str, str]:
    """Return the arguments of `cupy.ElementwiseKernel`. The kernel takes the source array, then each step's operand."""
    parameters, lines, dtype = [f"{get_storage_dtype(signature.source).name} v0"], [], signature.source
    for step_number, step in enumerate(signature.steps, 1):
        values = [_format_widening_cast(f"v{step_number - 1}", dtype)]
        if step.operand is not None:
            parameters.append(f"{get_storage_dtype(step.operand).name} p{step_number}")
            values.insert(0 if step.operand_first else 1, _format_widening_cast(f"p{step_number}", step.operand))
        operands = ", ".join(f"{name} = {value}" for name, value in zip("ab", values))
        result = _format_narrowing_cast(OPERATIONS[step.operation].cuda, dtype, step.dtype)
        compute_type = "double" if dtype.kind == "f" else "long long"
        lines.append(
            f"{C_TYPES[step.dtype]} v{step_number}; {{ const {compute_type} {operands}; v{step_number} = {result}; }}"
        )
        dtype = step.dtype
    return {
        "in_params": ", ".join(parameters),
        "out_params": f"{get_storage_dtype(dtype).name} y",
        "operation": "\n".join([*lines, f"y = v{len(signature.steps)}"]),
        "name": "chain",
        "preamble": PREAMBLE,
    }


def generate_reduction_source(name: str, dtype: DType) -> dict[str, str]:
    """Return the arguments of `cupy.ReductionKernel` for the reduction `name` over `dtype`."""
    reduction = REDUCTIONS[name]
    functions = (
        f"__device__ inline double prepare(double a) {{ return {reduction.cuda_prepare}; }}\n"
        f"__device__ inline double combine(double a, double b) {{ return {reduction.cuda_combine}; }}\n"
    )
    return {
        "in_params": f"{get_storage_dtype(dtype).name} x",
        "out_params": "float64 y",
        "map_expr": f"prepare({_format_widening_cast('x', dtype)})",
        "reduce_expr": "combine(a, b)",
        "post_map_expr": "y = a",
        "identity": repr(float(reduction.identity)).replace("inf", "infinite()"),
        "name": f"reduce_{name}",
        "reduce_type": "double",
        "preamble": PREAMBLE + functions,
    }
