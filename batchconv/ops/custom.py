"""Custom operators whose kernels the application provides, and what all custom operators share."""

from collections.abc import Mapping
from dataclasses import field
from typing import Any

from batchconv.ir import Builtin, Node, Op, TensorType
from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.ir.traits import ScaleConstraint


def encode_flexbuffer_map(options: Mapping[str, Any]) -> bytes:
    from flatbuffers import flexbuffers

    return bytes(flexbuffers.Dumps(dict(sorted(options.items()))))


@fast_dataclass(eq=False)
class ForeignOp(Op):
    """Only the types that the source declares are known, so this op is never evaluated, folded or deduplicated."""

    name: str
    options: bytes = field()
    results: tuple[TensorType, ...] = field()
    decodable = False
    data_operands = slice(0, 0)
    any_rank = True
    is_foreign = True
    scale_constraint = ScaleConstraint.UNQUANTIZED
    pure = runs_in_python = False

    def infer(self, *_: Node) -> TensorType:
        return TensorType.from_results(*self.results)

    def encode(self) -> Builtin:
        return Builtin(self.name, custom_options=self.options)
