"""ResolveModelFlags: unifying the `input_shapes` option with the shapes that a source declares."""

import operator
from collections.abc import Iterable, Sequence

from batchconv.builder import Context, Pass
from batchconv.diagnostics import ConversionError, DiagnosticError, Origin, Problem, suggest_close_match
from batchconv.ir import Dim, Shape, SymbolicDim, TensorType
from batchconv.ir.dims import are_compatible, is_static, unify
from batchconv.options import Options


def normalize_tensor_name(tensor_name: str) -> str:
    """Strip the suffix `:0`, since `x` and `x:0` name the same tensor."""
    return tensor_name.removesuffix(":0")


def parse_shape(dims: Iterable[int | None]) -> Shape:
    """Convert `dims` to a shape, in which None and -1 become symbolic dimensions."""
    shape: list[Dim] = []
    for dim in dims:
        if dim is not None and (isinstance(dim, bool) or not hasattr(dim, "__index__") or not -1 <= dim < 2**31):
            raise DiagnosticError(
                f"{dim!r} is not a dimension", "Use integers below 2**31, and -1 for an unknown size."
            )
        shape.append(SymbolicDim.create() if dim is None or dim == -1 else operator.index(dim))
    return tuple(shape)


class InputShapeResolver:
    """The `input_shapes` option. A reader passes each input through `resolve`, then calls `check_all_used`."""

    def __init__(self, options: Options, context: Context) -> None:
        self._input_shapes = options.input_shapes or {}
        self._remarks = context.remarks
        self._static_target = None if context.target.supports_dynamic_shapes else options.target
        self._inputs: dict[str, None] = {}

    def resolve(self, names: Sequence[str], declared: TensorType) -> TensorType:
        """Return `declared`, refined by the shape that `input_shapes` specifies for any of `names`."""
        self._inputs.update(dict.fromkeys(map(normalize_tensor_name, names)))
        for name in dict.fromkeys(normalize_tensor_name(name) + suffix for name in names for suffix in ("", ":0")):
            if (dims := self._input_shapes.get(name)) is not None:
                declared = self._narrow_type(declared, parse_shape(dims))
        return declared if self._static_target is None else self._fix_batch(normalize_tensor_name(names[0]), declared)

    def _fix_batch(self, name: str, declared: TensorType) -> TensorType:
        """Return `declared` with an unknown first dimension set to 1. Any other unknown dimension is an error."""
        if not declared.ranked or not is_static(declared.shape[1:]):
            dims = [
                str(dim) if isinstance(dim, int) else "SIZE" if axis else "1" for axis, dim in enumerate(declared.shape)
            ]
            raise DiagnosticError(
                f"target={self._static_target!r} requires static shapes, but input {name!r} is {declared}",
                f"Specify each unknown size with --input-shape {name}={','.join(dims) or 'SIZE,SIZE,...'}.",
            )
        if is_static(declared.shape):
            return declared
        self._remarks.fixed_batch_inputs[name] = declared
        return declared.replace_shape((1, *declared.shape[1:]))

    def _narrow_type(self, declared: TensorType, shape: Shape) -> TensorType:
        if declared.ranked and not are_compatible(declared.shape, shape):
            raise DiagnosticError(
                f"the specified shape {list(shape)} contradicts the declared shape {list(declared.shape)}"
            )
        self._remarks.record_applied(Pass.RESOLVE_MODEL_FLAGS, "input shapes applied")
        return declared.replace_shape(unify(declared.shape, shape) if declared.ranked else shape)

    def report_unused(self) -> list[Problem]:
        return [
            Problem(Origin(name, "input shape"), "the model has no such input", suggest_close_match(name, self._inputs))
            for name in map(normalize_tensor_name, self._input_shapes)
            if name not in self._inputs
        ]

    def check_all_used(self) -> None:
        if problems := self.report_unused():
            raise ConversionError(problems)


def reject_options(options: Options, kind: str, *names: str) -> None:
    """Raise `ConversionError` if any option in `names` is set, since none applies to a source of this `kind`."""
    if set_names := [name for name in names if getattr(options, name) is not None]:
        raise ConversionError(
            Problem(Origin(name, "option"), f"this option does not apply to {kind}") for name in set_names
        )
