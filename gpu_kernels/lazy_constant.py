"""Lazily evaluated constants: a view of stored data, and the elementwise steps still to apply."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpu_kernels.table import OPERATIONS, HostArray


class Step(NamedTuple):
    operation: str  # a key of OPERATIONS
    dtype: np.dtype[Any]  # of the result
    operand: HostArray | None = None
    operand_first: bool = False


class LazyConstant(NamedTuple):
    """A constant computed by applying `steps` to `source`.

    Every operand is a broadcast view with the shape of `source`, so one index addresses all of them.
    """

    source: HostArray
    steps: tuple[Step, ...] = ()

    @staticmethod
    def from_value(value: "LazyConstant | HostArray") -> "LazyConstant":
        return value if isinstance(value, LazyConstant) else LazyConstant(value)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.source.shape)

    @property
    def size(self) -> int:
        return self.source.size

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.steps[-1].dtype if self.steps else self.source.dtype

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def append_step(self, step: Step) -> "LazyConstant":
        if step.operand is not None:
            step = step._replace(operand=np.broadcast_to(step.operand, self.shape))
        return LazyConstant(self.source, (*self.steps, step))

    def rearrange_elements(self, rearrange: Callable[[HostArray], HostArray]) -> "LazyConstant":
        """Return the lazy constant for `rearrange(result)`; `rearrange` may only select or reorder elements."""
        steps = [
            step if step.operand is None else Step(step.operation, step.dtype, rearrange(step.operand), step[3])
            for step in self.steps
        ]
        return LazyConstant(rearrange(self.source), tuple(steps))

    def select(self, index: tuple[Any, ...]) -> "LazyConstant":
        if len(index) == 1 and index[0] is ...:
            return self
        return self.rearrange_elements(lambda array: array[index])

    def compute(self, out: HostArray | None = None) -> HostArray:
        """Evaluate all elements with NumPy, into `out` if provided. `Device` computes the same values by tiles."""
        value, scratch = self.source, out
        for name, dtype, operand, operand_first in self.steps:
            operation = OPERATIONS[name]
            arrays = (value,) if operand is None else (operand, value) if operand_first else (value, operand)
            if (
                scratch is not None
                and operation.in_place
                and scratch.dtype == value.dtype == dtype
                and dtype.kind == "f"
            ):
                value = operation.in_place(*arrays, out=scratch)
            elif (result := np.asarray(operation.formula(np, *arrays)).astype(dtype, copy=False)) is not value:
                value = scratch = result
        if out is None or value is out:
            return value
        out[...] = value
        return out
