"""Selecting NumPy or CuPy for a job."""

from collections.abc import Callable

import numpy as np

from batchconv.ir import Graph
from batchconv.ir.types import RESULTS
from gpu_kernels import ArrayModule, Device, DeviceError


def can_run_on_cupy(graph: Graph) -> bool:
    """Return whether CuPy has every dtype of `graph`. It lacks strings, resource handles and 4-bit integers."""
    return all(node.dtype.kind in "biufc" or node.dtype is RESULTS for node in graph.walk())


def run_on_best_backend[T](
    device: Device, job_name: str, cost: float, job: Callable[[ArrayModule], T], supports_cupy: bool = True
) -> T:
    """Call `job` with CuPy if that is profitable at `cost`, else with NumPy. `auto` falls back if the GPU fails."""
    if (xp := device.select_array_module(job_name, cost, supports_cupy)) is not np:
        try:
            return job(xp)
        except Exception as error:  # CuPy's errors share no narrower base class
            if device.choice == "cuda":
                job(np)  # raises the specific error if the model or the data is invalid
                raise DeviceError(f"the GPU failed: {error}") from error
            device.gpu_failure = str(error) or type(error).__name__
    return job(np)
