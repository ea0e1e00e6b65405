"""Per-layer precision, which is the only variable of the mixed-precision search."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Protocol

from batchconv.ir import Graph, Node


class Precision(IntEnum):
    QUANTIZED = 0  # as the `quantize` option specifies
    WEIGHT_ONLY = 1  # float arithmetic on 8-bit weights
    FLOAT = 2
    # On a target that `requires_integers`, `WEIGHT_ONLY` means int16 activations. `FLOAT` also adds a second layer,
    # whose int8 weights are the rounding errors of the first one's.


Precisions = Mapping[Node, Precision]  # an omitted layer is `QUANTIZED`


@dataclass
class QuantizedGraph:
    graph: Graph
    counterparts: Mapping[Node, Node]
    float_reasons: dict[Node, str] = field(default_factory=dict)  # the float fallback reason of each unquantized node
    defaulted: list[Node] = field(default_factory=list)  # tensors that took the default range


class Scheme(Protocol):
    """A mode of quantization, applied to one graph."""

    graph: Graph
    layers: list[Node]  # layers with a selectable precision, in topological order
    weighted: list[Node]  # the subset for which `WEIGHT_ONLY` differs from `FLOAT`

    def build(self, precisions: Precisions, simulated: bool = False) -> QuantizedGraph:
        """Return the graph for `precisions`.

        If `simulated`, kernel-internal rounding is explicit, for evaluation only.
        """
