"""Limits on time, work and memory. A small file can describe any amount of work, so nodes are checked in advance."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Const, Node, TensorType
from batchconv.ir.dims import is_static
from batchconv.ir.types import F32, RESULTS
from gpu_kernels import HostArray

_MIN_NODE_WORK = 2e5  # an overestimate, so that an infinite loop reaches `max_work` within seconds
_MIN_TRACKED_BYTES = 1 << 16


class ResourceLimitError(Exception):
    """Evaluation would exceed a resource limit. This does not imply that the model is invalid."""


class ResourceLimits(NamedTuple):
    max_work: float  # in the unit of `Cost.work`, summed over all calls
    max_live_bytes: int  # of the tensors that are allocated at one time, excluding constants


class Deadline:
    """Expires `timeout` seconds after its creation. `create_error` replaces the error for an infinite loop."""

    def __init__(self, timeout: float, create_error: Callable[[], Exception] | None = None) -> None:
        self._timeout, self._create_error = timeout, create_error
        self._end_time = time.monotonic() + timeout

    def get_remaining_seconds(self) -> float:
        """Return a positive number, or raise the error if the deadline has expired."""
        if (remaining_seconds := self._end_time - time.monotonic()) > 0:
            return remaining_seconds
        if self._create_error is not None:
            raise self._create_error()
        raise DiagnosticError(f"the loop did not finish in time (timeout: {self._timeout:g} s)")


class ResourceMeter:
    """Accumulates one interpreter's work and live host memory."""

    def __init__(self, limits: ResourceLimits) -> None:
        self._limits, self._work = limits, 0.0
        self._live_arrays = WeakValueDictionary[int, HostArray]()
        self._live_bytes_bound = 0  # includes freed arrays, and is recomputed only when it reaches the limit

    def record_node_cost(self, node: Node, operands: Sequence[Any]) -> None:
        """Add the cost of `node`. Raise `ResourceLimitError` if evaluating it would exceed a limit."""
        max_work, max_live_bytes = self._limits
        element_count = _count_result_elements(node, operands)
        cost = node.op.estimate_cost([getattr(x, "shape", ()) for x in operands], element_count)
        self._work += max(cost.work, _MIN_NODE_WORK)
        required_bytes = max(element_count, cost.scratch_size) * max(node.dtype.itemsize, F32.itemsize)
        if self._live_bytes_bound + required_bytes > max_live_bytes:
            self._live_bytes_bound = sum(array.nbytes for array in self._live_arrays.values())
        if self._live_bytes_bound + required_bytes > max_live_bytes:
            raise ResourceLimitError(f"at {node.origin}, the live tensors take more than {max_live_bytes >> 20} MiB")
        if self._work > max_work:
            raise ResourceLimitError(f"at {node.origin}, the estimated work exceeds {max_work:g} element operations")

    def track_value(self, value: Any) -> None:
        """Count the memory of `value` until it is freed."""
        if isinstance(value, np.ndarray) and value.nbytes >= _MIN_TRACKED_BYTES:
            owner = value.base if isinstance(value.base, np.ndarray) else value
            if owner.flags.owndata:
                self._live_arrays[id(owner)] = owner
                self._live_bytes_bound += owner.nbytes


def _count_result_elements(node: Node, operands: Sequence[Any]) -> int:
    """Return the size of the results. A data-dependent dimension, as in WHERE, is bounded by `operands` and omitted."""
    type = node.type
    if type.ranked and node.dtype is not RESULTS and is_static(type.shape):
        return math.prod(type.shape)
    if node.op.subgraphs or not all(isinstance(x, np.ndarray) for x in operands):
        return 0
    if node.op.elementwise:
        with suppress(ValueError):
            return np.broadcast(*operands).size
    constants = [
        Node(Const(array), (), TensorType(F32 if x.type.quant else x.dtype, array.shape), node.origin)
        for x, array in zip(node.inputs, operands)
    ]
    with suppress(DiagnosticError, IndexError, ValueError, TypeError, ArithmeticError):  # evaluation reports the error
        type = node.op.infer(*constants)
    return sum(math.prod(dim for dim in result.shape if isinstance(dim, int)) for result in type.results or (type,))
