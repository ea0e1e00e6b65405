"""One lazy constant for each operation and dtype that has a kernel, on edge-case values."""

import numpy as np

from gpu_kernels import OPERATIONS, LazyConstant, Step
from gpu_kernels.source import C_TYPES, has_kernel

FLOAT_DTYPES = [np.dtype(name) for name in ("float16", "float32", "float64")]
_COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}


def generate_edge_values(dtype, seed):
    rng = np.random.default_rng(seed)
    if dtype.kind == "b":
        return rng.integers(0, 2, 512).astype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return rng.permutation(np.r_[rng.integers(limits.min, limits.max, 256, dtype), rng.integers(0, 8, 256, dtype)])
    info = np.finfo(dtype)
    special = [0, 1, -1, 0.5, 1.5, 2.5, 6, np.inf, -np.inf, np.nan, info.max, info.tiny, info.tiny / 4, -info.tiny / 8]
    return rng.permutation(np.r_[np.tile(special, 8), rng.normal(0, 2, 400)]).astype(dtype)


def _is_binary(operation):
    return "b" in "".join(c if c.isalnum() or c == "_" else " " for c in operation.cuda).split()


def generate_constants():
    for name, operation in OPERATIONS.items():
        for dtype in C_TYPES:
            is_logical = name.startswith("logical")
            if is_logical != (dtype.kind == "b") or name == "cast" or (name == "bitwise_xor" and dtype.kind == "f"):
                continue
            if dtype.kind == "u" and name == "relu1":
                continue
            operand = generate_edge_values(dtype, 1) if _is_binary(operation) else None
            step = Step(name, np.dtype(bool) if name in _COMPARISONS else dtype, operand)
            if has_kernel(constant := LazyConstant(generate_edge_values(dtype, 0)).append_step(step)):
                yield constant
    for source in C_TYPES:
        for target in C_TYPES:
            values = generate_edge_values(source, 0)
            if source.kind == "f" and target.kind in "iu":  # out of range, the result is undefined
                values = np.clip(np.nan_to_num(values), 0 if target.kind == "u" else -100, 100)
            yield LazyConstant(values).append_step(Step("cast", target))
