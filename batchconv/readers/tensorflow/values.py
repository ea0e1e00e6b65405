"""The values that represent a TensorFlow tensor during import, other than a node or a list."""

from collections.abc import Iterable, Sequence
from dataclasses import field
from typing import Any

from batchconv.decompositions.control_flow import Missing
from batchconv.diagnostics import Problem
from batchconv.ir import DType
from batchconv.ir.fast_dataclass import fast_dataclass

TABLE_PARTS = (":keys", ":values")  # name suffixes of the two tensors in which a mutable table is saved


class Failed(Missing):
    """The result of a node that failed to import, or that depends on one. Reported only if an output depends on it."""

    __slots__ = ("causes", "problem")

    def __init__(self, problem: Problem | None, operands: Sequence[Any] = ()) -> None:
        self.problem = problem
        self.causes = [operand for operand in operands if isinstance(operand, Failed)]


class FailedDependencyError(Exception):
    """Raised when an import cannot continue without the value `failed`."""

    def __init__(self, failed: Failed) -> None:
        self.failed = failed


def collect_diagnostics(values: Iterable[Any]) -> list[Problem]:
    """Return the diagnostics of the failed `values` and of their ancestors, causes first."""
    problems: list[Problem] = []
    visited: set[Failed] = set()
    stack: list[Failed | Problem] = [value for value in reversed(list(values)) if isinstance(value, Failed)]
    while stack:
        top = stack.pop()
        if isinstance(top, Problem):
            problems.append(top)
        elif top not in visited:
            visited.add(top)
            stack += [*filter(None, [top.problem]), *reversed(top.causes)]
    return problems


@fast_dataclass()
class Variable:
    name: str  # the name of the defining node
    op: str = field(compare=False)
    dims: tuple[int, ...] | None = field(compare=False, default=None)  # as declared, with -1 for an unknown size

    @property
    def is_reference(self) -> bool:
        """Whether this is a TF1 reference variable, which is read implicitly wherever a tensor is expected."""
        return self.op != "VarHandleOp"


@fast_dataclass()
class Table:
    name: str
    key_dtype: DType
    value_dtype: DType
    mutable: bool


@fast_dataclass()
class ArrayHandle:
    """A TensorArray handle. The contents are propagated as the value of its `flow`, which orders all accesses."""

    is_dynamic_size: bool
