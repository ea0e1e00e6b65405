"""MatchInterface: adopting the order and names of a deployed model's inputs and outputs."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from batchconv.builder import Context, Pass
from batchconv.diagnostics import ConversionError, Origin, Problem, format_names
from batchconv.ir import Graph, Model, Node
from batchconv.ir.dims import are_compatible

_METADATA_KEY = "TFLITE_METADATA"  # describes inputs and outputs by position


class _InterfaceTensor(NamedTuple):
    name: str
    tensor: str
    node: Node


def match_interface(model: Model, deployed: Model, context: Context) -> Model:
    """Return `model` with the interface of `deployed`, of which only input and output names and types are read."""
    problems: list[Problem] = []
    signatures, rest = {}, dict(model.signatures)
    for key, old in deployed.signatures.items():
        source_key = next(iter(rest)) if len(model.signatures) == len(deployed.signatures) == 1 else key
        if (graph := rest.pop(source_key, None)) is None:
            reason = "the deployed model has this signature, and the converted model does not"
            problems.append(
                Problem(
                    Origin(key, "signature"), reason, f"Available signatures: {format_names(list(model.signatures))}."
                )
            )
            continue
        inputs, outputs = (
            _match_tensors(role, old_entries, new_entries, key, problems)
            for role, old_entries, new_entries in zip(
                ("input", "output"), _list_interface_tensors(old), _list_interface_tensors(graph)
            )
        )
        signatures[key] = matched = replace(
            graph,
            inputs={entry.name: new.node for entry, new in inputs},
            outputs={entry.name: new.node for entry, new in outputs},
            input_tensor_names=old.input_tensor_names,
            output_tensor_names=old.output_tensor_names,
        )
        for entry, new in (*inputs, *outputs):
            context.remarks.record_applied(
                Pass.MATCH_INTERFACE, f"{new.name} is now {entry.name}", new.name != entry.name
            )
            _warn_of_differences(entry, new.node, context)
        if (
            _METADATA_KEY in model.metadata
            and not problems
            and _list_interface_nodes(matched) != _list_interface_nodes(graph)
        ):
            problems.append(
                Problem(
                    Origin(_METADATA_KEY, "metadata"),
                    "the metadata describes inputs and outputs by index, and match reorders them",
                )
            )
    if problems:
        raise ConversionError(problems)
    return replace(model, signatures=signatures | rest)


def _list_interface_nodes(graph: Graph) -> list[Node]:
    return [*graph.inputs.values(), *graph.outputs.values()]


def _list_interface_tensors(graph: Graph) -> list[list[_InterfaceTensor]]:
    sides: list[tuple[Mapping[str, Node], Mapping[str, str]]]
    sides = [(graph.inputs, graph.input_tensor_names), (graph.outputs, graph.output_tensor_names)]
    return [
        [_InterfaceTensor(name, tensors.get(name, name), node) for name, node in nodes.items()]
        for nodes, tensors in sides
    ]


def _is_compatible(old: _InterfaceTensor, new: _InterfaceTensor) -> bool:
    a, b = old.node.type, new.node.type
    return a.dtype == b.dtype and (not (a.ranked and b.ranked) or are_compatible(a.shape, b.shape))


def _match_tensors(
    role: str, old: list[_InterfaceTensor], new: list[_InterfaceTensor], key: str, problems: list[Problem]
) -> list[tuple[_InterfaceTensor, _InterfaceTensor]]:
    """Pair `old` with `new` by name, then by dtype and shape where that is unambiguous, and never by index."""

    def get_name_variants(entry: _InterfaceTensor) -> set[str]:
        names = {entry.name.removesuffix(":0"), entry.tensor.removesuffix(":0")}
        return names | {name.removeprefix(f"{prefix}_") for name in names for prefix in (key, "serving_default")}

    if len(old) != len(new):
        reason = f"the deployed model has {len(old)} {role}s, and the converted model has {len(new)}"
        deployed, converted = (format_names([entry.name for entry in side]) for side in (old, new))
        hint = f"Deployed: {deployed}. Converted: {converted}."
        problems.append(Problem(Origin(key, "signature"), reason, hint))
        return []
    tests: list[Callable[[_InterfaceTensor, _InterfaceTensor], bool]] = [
        lambda a, b: a.name == b.name,
        lambda a, b: not get_name_variants(a).isdisjoint(get_name_variants(b)),
        _is_compatible,
    ]
    matches: dict[_InterfaceTensor, _InterfaceTensor] = {}
    for test in tests:
        candidate_pairs = [
            (a, b) for a in old if a not in matches for b in new if b not in matches.values() and test(a, b)
        ]
        matches |= {a: b for a, b in candidate_pairs if sum(a is x or b is y for x, y in candidate_pairs) == 1}
    for entry in old:
        if entry in matches and _is_compatible(entry, matches[entry]):
            continue
        candidates = [other.name for other in new if other not in matches.values() and _is_compatible(entry, other)]
        if entry in matches:
            reason, hint = (
                f"the type is {entry.node.type} in the deployed model, and {matches[entry].node.type} in the "
                "converted one",
                "",
            )
        elif candidates:
            reason = f"the type {entry.node.type} is ambiguous: it matches {format_names(candidates)}"
            hint = f"Give the source's {role}s the names that the deployed model uses."
        else:
            reason, hint = f"the converted model has no {role} of that name or of type {entry.node.type}", ""
        problems.append(Problem(Origin(entry.name, f"deployed {role}"), reason, hint))
    return [(entry, matches[entry]) for entry in old if entry in matches]


def _warn_of_differences(old: _InterfaceTensor, new: Node, context: Context) -> None:
    before, after = (quant and quant[:2] for quant in (old.node.type.quant, new.type.quant))
    if before != after:
        context.remarks.warn(f"{old.name!r} has a different scale or zero point than in the deployed model.")
    has_new_dynamic_dim = any(
        isinstance(a, int) and a != 1 and not isinstance(b, int) for a, b in zip(old.node.shape, new.shape)
    )
    if has_new_dynamic_dim and not new.inputs:
        context.remarks.warn(f"{old.name!r} was {old.node.type}, and must now be resized. See --input-shape.")
