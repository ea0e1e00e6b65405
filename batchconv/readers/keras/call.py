"""The context that a layer's importer receives."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Any, Protocol

from batchconv.builder import Builder, Pass
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.ir.types import F32
from batchconv.readers.keras.files import KerasFile
from batchconv.readers.keras.registry import EXPORT_HINT, LayerKind, Tensor
from batchconv.readers.keras.state_variables import StateVariables
from batchconv.readers.keras.structure import Layer


class LayerWalker(Protocol):
    """The part of `Walker` that importers use, to read the file and to call nested layers."""

    b: Builder
    file: KerasFile
    memory: StateVariables

    def apply(
        self, layer: Layer, arguments: Sequence[Any], keywords: Mapping[str, Any], training: bool
    ) -> list[Tensor]: ...

    def get_layer_kind(self, layer: Layer) -> LayerKind: ...

    def parse_settings(self, layer: Layer, kind: LayerKind) -> dict[str, Any]: ...


@fast_dataclass()
class Call:
    """One invocation of a layer."""

    walker: LayerWalker
    layer: Layer
    training: bool = False
    masks: Mapping[str, Any] = field(default_factory=dict)  # of each argument, in that argument's structure
    arguments: Mapping[str, Any] = field(default_factory=dict)  # as `Tensor`s

    @property
    def b(self) -> Builder:
        return self.walker.b

    @property
    def version(self) -> tuple[int, int]:
        return self.walker.file.version

    @property
    def keras3(self) -> bool:
        return self.version >= (3, 0)

    def get_weight(self, name: str) -> Node:
        if (array := self.layer.weights[name]).dtype.kind in "biuc":
            raise DiagnosticError(
                f"the weight {name!r} has dtype {array.dtype.name}, but must be floating-point", EXPORT_HINT
            )
        return self.b.cast(self.b.const(array), F32)

    def get_optional_weight(self, name: str) -> Node | None:
        return self.get_weight(name) if name in self.layer.weights else None

    def add_bias(self, x: Node, name: str = "bias") -> Node:
        return self.b.add(x, self.get_weight(name)) if name in self.layer.weights else x

    def apply(self, inner: Layer, *arguments: Any, **keywords: Any) -> list[Tensor]:
        """Call `inner`, a layer that this layer wraps."""
        return self.walker.apply(inner, arguments, keywords, self.training)

    def propagate_mask(self, mask: Node | None) -> Node | None:
        """Return the output mask of a recurrent or time-distributed layer whose input has `mask`."""
        if mask is None or self.version < (3, 16):
            return mask
        self.b.remarks.record_missed(
            Pass.RESOLVE_MODEL_FLAGS, self.layer.origin, "the output mask is dropped, as in Keras 3.16"
        )
        return None

    def reject_training(self, is_random: object = True) -> None:
        if self.training and is_random:
            raise DiagnosticError(
                "the layer is called with training=True, which makes its outputs random",
                "Build the model without that argument, and save it again.",
            )
