"""What every reader of calibration data returns, and the helpers that they share."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from batchconv.builder import Context
from batchconv.diagnostics import DiagnosticError, format_names
from batchconv.ir import Input, Model, Node
from batchconv.ir.types import get_dtype_name
from batchconv.quantize.datasets.sequence import Label
from batchconv.quantize.settings import map_inputs_by_name, strip_output_index
from gpu_kernels import HostArray

LABEL_KEYS = ("labels", "label", "image/class/label")


class Dataset(NamedTuple):
    size: int
    read_entry: Callable[[int], dict[str, Any]]  # returns the arrays of one sample, by input name
    describe_entry: Callable[[int], str] = str  # returns the location of one sample, for diagnostics
    labels: Sequence[Label] | None = None


class ModelInputs:
    """The inputs of all signatures, and the conversion's context."""

    def __init__(self, model: Model, context: Context) -> None:
        self.context, graphs = context, model.signatures.values()
        self._nodes = {name: node for graph in graphs for name, node in map_inputs_by_name(graph).items()}
        inputs = {name: node for graph in graphs for name, node in graph.inputs.items()}
        required = [name for name, node in inputs.items() if isinstance(node.op, Input) and node.op.default is None]
        self.required_names = required or list(inputs)

    def find_node(self, name: str) -> Node | None:
        return self._nodes.get(strip_output_index(name))

    def get_sole_input(self, description: str) -> tuple[str, Node]:
        """Return the input that receives the unnamed data `description`."""
        if len(self.required_names) != 1:
            raise DiagnosticError(
                f"{description} can feed only one input, and the model has {format_names(self.required_names)}",
                "Give an .npz file with an array named for each input, or select one signature with --signature.",
            )
        return self.required_names[0], self._nodes[strip_output_index(self.required_names[0])]


@contextmanager
def report_read_errors(path: str, *error_types: type[Exception]) -> Iterator[None]:
    caught_types: tuple[type[Exception], ...] = (OSError, ValueError, EOFError, *error_types)
    try:
        yield
    except caught_types as error:
        raise DiagnosticError(f"cannot read {path!r}: {getattr(error, 'strerror', None) or error}") from error


def reshape_values(values: HostArray, name: str, node: Node) -> HostArray:
    """Return the flat `values` in the shape of the input `node`, and numbers in its dtype.

    The last unknown dimension is inferred, and other unknown dimensions are 1.
    """
    shape = [dim if isinstance(dim, int) else 1 for dim in node.shape] if node.type.ranked else [1, values.size]
    if unknown_axes := [axis for axis, dim in enumerate(node.shape) if not isinstance(dim, int) and axis]:
        shape[unknown_axes[-1]] = values.size // max(math.prod(shape), 1)
    if math.prod(shape) != values.size:
        raise DiagnosticError(f"the sample has {values.size} values, and input {name!r} takes {node.type}")
    if values.dtype.kind in "iuf" and node.dtype.kind in "biuf":
        converted = values.astype(node.dtype)
        if node.dtype.kind != "f" and (mismatches := values[converted != values]).size:
            raise DiagnosticError(f"input {name!r} is {get_dtype_name(node.dtype)}, and cannot hold {mismatches[0]}")
        values = converted
    return np.reshape(values, shape)
