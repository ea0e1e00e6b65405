"""Options that choose what to read from the source."""

from collections.abc import Mapping, Sequence
from typing import Any

from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.options.field import option, split_names


def _parse_named_shape(text: str) -> dict[str, list[int | None]]:
    name, equals, dims = text.rpartition("=")
    try:
        if name and equals:
            return {name: [None if dim.lower() in ("?", "none") else int(dim) for dim in split_names(dims)]}
    except ValueError:
        pass
    raise ValueError(f"{text!r} is not of the form NAME=1,224,224,3 (with ? or -1 for an unknown dimension)")


def _parse_named_value(text: str) -> dict[str, Any]:
    import json

    name, equals, value = text.partition("=")
    if not (name and equals):
        raise ValueError(f"{text!r} is not of the form is_training=false")
    try:
        return {name: json.loads(value.lower() if value in ("True", "False") else value)}
    except ValueError:
        return {name: value}


def _parse_back_edge(text: str) -> dict[str, str]:
    state, _, source = text.partition("=")
    if not (state and source):
        raise ValueError(f"{text!r} is not of the form STATE=NEXT_STATE")
    return {state: source}


@fast_dataclass(kw_only=True)
class SourceOptions:
    inputs: Sequence[str] | None = option(
        None, "tensors to feed; their producers are removed", metavar="A,B", parse=split_names, repeats=True
    )
    outputs: Sequence[str] | None = option(None, "tensors to compute", metavar="A,B", parse=split_names, repeats=True)
    input_shapes: Mapping[str, Sequence[int | None] | None] | None = option(
        None,
        "an input's dimensions, with ? for an unknown one",
        name="input-shape",
        metavar="NAME=1,224,224,3",
        parse=_parse_named_shape,
        repeats=True,
    )
    constants: Mapping[str, Any] | None = option(
        None,
        "replace a tensor, such as a training flag, with a constant written in JSON",
        name="constant",
        metavar="NAME=VALUE",
        parse=_parse_named_value,
        repeats=True,
    )
    rnn_states: Mapping[str, str] | None = option(
        None,
        "make STATE a variable, initially zero, that each call updates to NEXT",
        name="rnn-state",
        metavar="STATE=NEXT",
        parse=_parse_back_edge,
        repeats=True,
    )
    signatures: Sequence[str] | None = option(
        None,
        "a SavedModel signature to convert (default: all)",
        name="signature",
        metavar="KEY",
        parse=split_names,
        repeats=True,
    )
    tags: Sequence[str] | None = option(
        None, "the tags of the SavedModel's graph (default: serve)", metavar="A,B", parse=split_names, repeats=True
    )
