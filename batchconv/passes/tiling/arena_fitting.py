"""Tiles a model until its arena fits in `max_arena`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from batchconv.builder import Builder, Context, Pass, ReplacementHistory
from batchconv.diagnostics import ConversionError, Origin, Problem
from batchconv.ir import Graph, Model, Node
from batchconv.memory.arena import MemoryPlan
from batchconv.passes.tiling.regions import RegionSelector, Tiling, count_products
from batchconv.passes.tiling.strips import tile_region

_LIMIT_RATIO = 0.97  # between consecutive limits on the live bytes


class _Candidate(NamedTuple):
    model: Model
    plan: MemoryPlan
    tilings: Sequence[Tiling] = ()
    replacements: Sequence[dict[Node, Node]] = ()


def fit_arena(model: Model, max_arena: int, context: Context, lineage: ReplacementHistory) -> tuple[Model, float]:
    """Return the least tiled model that fits, and its additional multiplications as a fraction of those of `model`.

    Raises `ConversionError`, with the smallest arena that was reached, if none fits.
    """
    plans = []
    for candidate in _generate_candidates(model, context):
        plans.append(plan := candidate.plan)
        if plan.min_arena_size <= max_arena and plan.arena_size <= max_arena:
            lineage += candidate.replacements
            for region, strip_count in candidate.tilings:
                description = f"{len(region)} operators up to {region[-1].origin} in {strip_count} strips"
                context.remarks.record_applied(Pass.TILE, description)
            product_count = count_products(model.walk())
            return candidate.model, (count_products(candidate.model.walk()) - product_count) / max(product_count, 1)
    smallest = plans[0]
    for plan in sorted(plans, key=lambda plan: plan.min_arena_size):
        if plan.min_arena_size < smallest.arena_size and plan.arena_size < smallest.arena_size:
            smallest = plan
    reason = (
        f"max_arena={max_arena} is too small: the smallest arena that was reached is {smallest.arena_size:,} bytes, "
        f"of which {smallest.activation_size:,} are activations"
    )
    raise ConversionError([Problem(Origin("max_arena", "option"), reason, f"Pass --max-arena {smallest.arena_size}.")])


def _generate_candidates(model: Model, context: Context) -> Iterator[_Candidate]:
    """Yield `model`, then tilings with decreasing peaks. The sequence does not depend on `max_arena`."""
    plan = MemoryPlan(model)
    yield _Candidate(model, plan)
    selectors = {key: RegionSelector(graph, plan, context) for key, graph in model.signatures.items()}
    size_limit, smallest_size = plan.peak_size, plan.arena_size
    while size_limit and plan.persistent_size < smallest_size:  # more strips only increase the persistent size
        size_limit = int(min(size_limit, plan.peak_size) * _LIMIT_RATIO)
        signatures, all_tilings, replacements = {}, list[Tiling](), []
        for key, graph in model.signatures.items():
            if (tilings := selectors[key].select_tilings(size_limit)) is None:
                return
            replacements.append(_apply_tilings(graph, {x.region[-1]: x for x in tilings}, context))
            signatures[key] = graph.remap(replacements[-1])
            all_tilings += reversed(tilings)
        tiled = replace(model, signatures=signatures)
        plan = MemoryPlan(tiled)
        yield _Candidate(tiled, plan, all_tilings, replacements)


def _apply_tilings(graph: Graph, tilings: Mapping[Node, Tiling], context: Context) -> dict[Node, Node]:
    """Return the replacement of each node of `graph`. `tilings` is keyed by the last node of each region."""
    b, replacements = Builder(context), dict[Node, Node]()
    for node in graph:
        b.origin, operands = node.origin, tuple(replacements[x] for x in node.inputs)
        if node in tilings:
            replacements[node] = tile_region(b, *tilings[node], replacements.__getitem__)
        else:
            replacements[node] = node if operands == node.inputs else b.create_node(node.op, operands, node.type)
    return replacements
