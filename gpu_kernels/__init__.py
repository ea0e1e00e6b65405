"""Array operations for batchconv: CuPy kernels, and their tiled, multithreaded CPU implementations in NumPy."""

from gpu_kernels.device import Device, DeviceChoice, DeviceError
from gpu_kernels.lazy_constant import LazyConstant, Step
from gpu_kernels.pages import MappedFile, release_pages
from gpu_kernels.table import OPERATIONS, REDUCTIONS, Array, ArrayModule, HostArray
from gpu_kernels.threads import get_default_thread_count
from gpu_kernels.transfers import to_device, to_host

__all__ = [
    "OPERATIONS",
    "REDUCTIONS",
    "Array",
    "ArrayModule",
    "Device",
    "DeviceChoice",
    "DeviceError",
    "HostArray",
    "LazyConstant",
    "MappedFile",
    "Step",
    "get_default_thread_count",
    "release_pages",
    "to_device",
    "to_host",
]
