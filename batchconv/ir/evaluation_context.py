"""The interface between the interpreter and the ops that need more than their operands."""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from batchconv.ir.graph import Graph
from batchconv.ir.op import Op
from gpu_kernels import Array, ArrayModule


class EvaluationContext(Protocol):
    """The part of `batchconv.interpreter.Interpreter` that ops use."""

    xp: ArrayModule
    state: dict[Hashable, Any]  # the contents of variables and tables, which persist between calls

    @property
    def generator(self) -> "np.random.Generator": ...  # quoted, so that numpy.random is imported only when used

    def run(self, graph: Graph, inputs: Sequence[Array]) -> list[Array]: ...

    def run_opaque_op(self, op: Op, operands: Sequence[Array]) -> Any: ...

    def check_deadline(self) -> None: ...


class ContextualOp(Op):
    """A stateful, random, control-flow or opaque op. It implements `execute` instead of `evaluate`."""

    def execute(self, context: EvaluationContext, *arrays: Any, **_: Any) -> Any:
        """Return the result for the operands `arrays`, in the form that `Op.evaluate` specifies."""
        raise NotImplementedError
