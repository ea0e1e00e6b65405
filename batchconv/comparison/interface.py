"""Pairing the signatures and tensors of two files, and finding the changes that a caller would observe."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from batchconv.comparison.model_file import Endpoint, EntryPoint, ModelFile
from batchconv.comparison.result import Change, ChangeKind
from batchconv.ir import QuantizationParameters
from batchconv.ir.types import get_dtype_name

_SCALE_TOLERANCE = 1e-6  # float32 rounding


class SignaturePair(NamedTuple):
    old: EntryPoint
    new: EntryPoint
    inputs: dict[str, str]  # the new name by the old one
    outputs: dict[str, str]


def match_signatures(old: ModelFile, new: ModelFile) -> list[SignaturePair]:
    """Pair signatures by key. The first ones, which run if a caller selects none, also pair under different keys."""
    pairs, new_default = [], next(iter(new.entry_points.values()))
    for index, (key, before) in enumerate(old.entry_points.items()):
        after = new.entry_points.get(key) if before.is_declared else None
        if after is None and index == 0 and not (before.is_declared and new_default.key in old.entry_points):
            after = new_default
        if after is not None:
            inputs, outputs = _match_tensors(before.inputs, after.inputs), _match_tensors(before.outputs, after.outputs)
            pairs.append(SignaturePair(before, after, inputs, outputs))
    return pairs


def _match_tensors(old: Mapping[str, Endpoint], new: Mapping[str, Endpoint]) -> dict[str, str]:
    """Pair by signature name, then by tensor name, and the remainder by position if the counts are equal."""
    pairs, unpaired = {name: name for name in old if name in new}, [name for name in new if name not in old]
    for name, endpoint in old.items():
        matches = [x for x in unpaired if new[x].tensor_name == endpoint.tensor_name]
        if name not in pairs and matches:
            pairs[name] = matches[0]
            unpaired.remove(matches[0])
    if len(old) == len(new):
        pairs |= dict(zip([name for name in old if name not in pairs], unpaired))
    return {name: pairs[name] for name in old if name in pairs}


def find_interface_changes(old: ModelFile, new: ModelFile, pairs: list[SignaturePair]) -> Iterator[Change]:
    before, after = ([key for key, x in file.entry_points.items() if x.is_declared] for file in (old, new))
    # A caller can omit the key only if a file has one signature, so a second one is a break.
    if after[: len(before)] != before or len(before) == 1 < len(after):
        yield Change(ChangeKind.SIGNATURES, f"the signatures changed from {before} to {after}")
    for pair in pairs:
        qualifier = f" of {pair.old.key!r}" if len(old.entry_points) > 1 else ""
        for role in ("input", "output"):
            yield from _find_tensor_changes(pair, role, qualifier)


def _find_tensor_changes(pair: SignaturePair, role: str, qualifier: str) -> Iterator[Change]:
    old, new = (x.inputs if role == "input" else x.outputs for x in (pair.old, pair.new))
    names = pair.inputs if role == "input" else pair.outputs
    if len(old) != len(new):
        yield Change(ChangeKind.SIGNATURES, f"the {role}s{qualifier} changed from {list(old)} to {list(new)}")
    if list(names.values()) != [name for name in new if name in names.values()]:
        yield Change(ChangeKind.ORDER, f"the order of the {role}s{qualifier} changed from {list(old)} to {list(new)}")
    for name, new_name in names.items():
        before, after, subject = old[name], new[new_name], f"{role} {name!r}{qualifier}"
        if pair.old.is_declared and pair.new.is_declared and name != new_name:
            yield Change(ChangeKind.NAMES, f"{subject} was renamed to {new_name!r}")
        for kind, attribute, old_value, new_value in _list_changed_attributes(before, after, role):
            yield Change(kind, f"the {attribute} of {subject} changed from {old_value} to {new_value}")


def _list_changed_attributes(old: Endpoint, new: Endpoint, role: str) -> Iterator[tuple[ChangeKind, str, str, str]]:
    if old.tensor_name != new.tensor_name:
        yield ChangeKind.NAMES, "tensor name", repr(old.tensor_name), repr(new.tensor_name)
    if old.type.dtype != new.type.dtype:
        yield ChangeKind.DTYPE, "dtype", get_dtype_name(old.type.dtype), get_dtype_name(new.type.dtype)
    if not _is_shape_compatible(old, new, role):
        yield ChangeKind.SHAPE, "shape", str(list(old.dims)), str(list(new.dims))
    elif role == "input" and old.initial_shape != new.initial_shape:
        yield ChangeKind.SHAPE, "initial shape", str(list(old.initial_shape)), str(list(new.initial_shape))
    if not _is_quantization_equal(old.type.quant, new.type.quant):
        before, after = map(_format_quantization, (old.type.quant, new.type.quant))
        yield ChangeKind.QUANTIZATION, "quantization", before, after


def _is_shape_compatible(old: Endpoint, new: Endpoint, role: str) -> bool:
    """An input may become more general. An output's unknown dimensions are compared when the files run."""
    if role == "output" and not (old.type.ranked and new.type.ranked):
        return True
    return len(old.dims) == len(new.dims) and all(
        after in (before, -1) or (role == "output" and before == -1) for before, after in zip(old.dims, new.dims)
    )


def _is_quantization_equal(old: QuantizationParameters | None, new: QuantizationParameters | None) -> bool:
    if old is None or new is None:
        return old is new
    return (old.zero_points, old.axis) == (new.zero_points, new.axis) and all(
        math.isclose(before, after, rel_tol=_SCALE_TOLERANCE) for before, after in zip(old.scales, new.scales)
    )


def _format_quantization(quant: QuantizationParameters | None) -> str:
    if quant is None:
        return "none"
    scales, zero_points = ", ".join(f"{x:.7g}" for x in quant.scales), ", ".join(map(str, quant.zero_points))
    return f"(scale {scales}, zero point {zero_points})"
