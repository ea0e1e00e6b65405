"""Transfers of whole arrays between the host and an array module's memory."""

import numpy as np

from gpu_kernels.table import Array, ArrayModule, HostArray
from gpu_kernels.tiling import get_memory_order


def to_device(xp: ArrayModule, array: HostArray) -> Array:
    """Copy `array` to `xp` in memory order, because CuPy would otherwise transpose it on the host first."""
    order = get_memory_order(array)
    return xp.asarray(array.transpose(order)).transpose(np.argsort(order).tolist())


def to_host(array: Array) -> HostArray:
    return np.asarray(array.get() if hasattr(array, "get") else array)
