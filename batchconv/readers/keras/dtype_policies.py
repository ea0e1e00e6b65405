"""The effect of a layer's `dtype` policy on its arguments, where that policy is not floating-point."""

from typing import Any

from batchconv.builder import Builder
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, Node
from batchconv.ir.types import FLOATS, get_dtype_name
from batchconv.readers.keras.registry import EXPORT_HINT, LayerKind, PolicyCast, map_structure


def create_policy_error(dtype: DType, operation: str = "this layer") -> DiagnosticError:
    return DiagnosticError(f"the dtype policy {get_dtype_name(dtype)} is not supported for {operation}", EXPORT_HINT)


def cast_arguments(
    builder: Builder, kind: LayerKind, arguments: dict[str, Any], dtype: DType, autocast: bool
) -> dict[str, Any]:
    """Return `arguments` as a layer of `kind` receives them under a policy of `dtype`, which is not floating-point.

    `autocast` says whether Keras casts floating-point arguments to such a policy, which only Keras 3 does.
    """
    casts_all = kind.policy_cast is PolicyCast.ALL
    if kind.policy_cast is PolicyCast.NONE or not (casts_all or autocast):
        return arguments
    is_supported = dtype.kind in "iu" if casts_all else not kind.floats
    if not is_supported:
        raise create_policy_error(dtype)

    def cast_tensor(x: Any) -> Any:
        return builder.cast(x, dtype) if isinstance(x, Node) and (casts_all or x.dtype in FLOATS) else x

    return {name: map_structure(cast_tensor, value) for name, value in arguments.items()}
