"""Cost model that decides when the GPU is profitable. Costs are nanoseconds, measured by `benchmarks/kernels.py`."""

import math

from gpu_kernels.lazy_constant import LazyConstant
from gpu_kernels.table import OPERATIONS

# Importing CuPy, creating a context and compiling with an empty cache: one kernel for a fold, about 100 for a graph.
FOLD_STARTUP_COST, GRAPH_STARTUP_COST = 3e9, 30e9
# After CUDA has started, a smaller saving does not cover the launch overhead.
MIN_SAVING = 4e6

# Per element, on one thread.
_ARITHMETIC_COST, _TRANSCENDENTAL_COST, _TRANSPOSE_COST, _STAGING_COST = 0.2, 1.0, 1.5, 1.3


def estimate_fold_saving(constant: LazyConstant, threads: int) -> float:
    """Estimate the time that the GPU saves on `constant`.

    Its only significant cost is staging through pinned memory.
    """
    step_cost = sum(
        _ARITHMETIC_COST if OPERATIONS[step.operation].exact else _TRANSCENDENTAL_COST for step in constant.steps
    )
    transpose_cost = 0 if constant.source.flags.c_contiguous else _TRANSPOSE_COST
    return max(step_cost + transpose_cost - _STAGING_COST, 0) * constant.size / threads


def estimate_graph_saving(cost: float, threads: int) -> float:
    """Estimate the time that the GPU saves on a graph of `cost`.

    Only matrix products scale with `threads` on the CPU.
    """
    return cost / 2 / math.sqrt(threads)
