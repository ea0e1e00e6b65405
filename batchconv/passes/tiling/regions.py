"""Selects the regions of a graph to tile, and their strip counts, for a limit on the live bytes."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from batchconv.builder import Builder, Context
from batchconv.ir import Graph, Node
from batchconv.memory.arena import MemoryPlan, compute_persistent_size
from batchconv.memory.lifetimes import Lifetimes, compute_live_sizes, compute_peak_size
from batchconv.memory.tensors import compute_size, count_elements, get_stored_shape, is_operator
from batchconv.ops.convolution import Convolution
from batchconv.ops.linear import BatchMatMul, FullyConnected
from batchconv.ops.transposed import TransposeConv
from batchconv.passes.tiling.strips import list_tiled_operands, select_axis, tile_region

_MAX_REGION_LENGTH = 12  # operators; the bound keeps the search linear in the size of the graph
_STRIP_COUNTS = (2, 3, 4, 5, 6, 7, 8, 10, 14, 20, 28)
_ARITHMETIC_WEIGHT = 0.25  # 1% more arithmetic costs as much as 0.25% of the untiled arena


class Tiling(NamedTuple):
    region: Sequence[Node]
    strip_count: int


class _Estimate(NamedTuple):
    peak_size: int
    cost: float  # of the additional persistent bytes and arithmetic


def count_products(nodes: Iterable[Node]) -> int:
    """Return the multiplications of the convolutions and matrix products among `nodes`."""
    count = 0
    for node in nodes:
        if isinstance(node.op, Convolution | FullyConnected | BatchMatMul | TransposeConv):
            shapes = [tuple(get_stored_shape(x.type)) for x in node.inputs]
            count += node.op.estimate_cost(shapes, count_elements(node.type)).product_count
    return count


class RegionSelector:
    """A region is a run of consecutive operators, of which only the last has a user outside the run."""

    def __init__(self, graph: Graph, plan: MemoryPlan, context: Context) -> None:
        self._context = context
        order = plan.get_order(graph)
        self._operators = operators = list(filter(is_operator, order))
        lifetimes = Lifetimes(plan.get_order)
        lifetimes.add_graph(graph)
        live_sizes = compute_live_sizes([*lifetimes.create_blocks().values(), lifetimes.scratch])
        times = [*(lifetimes.start_times[node] for node in operators), lifetimes.time + 1]
        self._live_sizes = [max(live_sizes[start:stop], default=0) for start, stop in itertools.pairwise(times)]
        self._last_uses = {x: index for index, node in enumerate(operators) for x in node.inputs}
        retained = [*graph.outputs.values(), *(x for node in order if not is_operator(node) for x in node.inputs)]
        self._last_uses |= dict.fromkeys(retained, len(operators))
        self._starts = [list(self._find_region_starts(stop)) for stop in range(len(operators) + 1)]
        self._byte_cost = 1 / plan.min_arena_size
        self._product_cost = _ARITHMETIC_WEIGHT / max(count_products(graph), 1)
        self._estimates: dict[tuple[int, int, int], _Estimate] = {}

    def select_tilings(self, size_limit: int) -> list[Tiling] | None:
        """Return the cheapest tilings that keep the live bytes within `size_limit`, or None if there are none."""
        # For each prefix of the operators: its lowest cost, and the start and strip count of its last region.
        best = {0: (0.0, 0, 1)}
        for stop in range(1, len(self._operators) + 1):
            if stop - 1 in best and self._live_sizes[stop - 1] <= size_limit:
                best[stop] = best[stop - 1][0], stop - 1, 1
            for start in self._starts[stop]:
                if start not in best or max(self._live_sizes[start:stop]) <= size_limit:
                    continue
                for strip_count in self._list_strip_counts(start, stop, size_limit):
                    peak_size, cost = self._estimate_tiling(start, stop, strip_count)
                    if stop in best and best[start][0] + cost >= best[stop][0]:
                        break
                    if peak_size <= size_limit:
                        best[stop] = best[start][0] + cost, start, strip_count
                        break
        if (stop := len(self._operators)) not in best:
            return None
        tilings = []
        while stop:
            _, start, strip_count = best[stop]
            if strip_count > 1:
                tilings.append(Tiling(self._operators[start:stop], strip_count))
            stop = start
        return tilings

    def _find_region_starts(self, stop: int) -> Iterator[int]:
        whole_operands: set[Node] = set()
        for start in reversed(range(max(stop - _MAX_REGION_LENGTH, 0), stop)):
            node = self._operators[start]
            indices = list_tiled_operands(node)
            if not indices or node in whole_operands or select_axis(node) != select_axis(self._operators[stop - 1]):
                return
            if start < stop - 1 and self._last_uses[node] >= stop:
                return
            whole_operands.update(x for index, x in enumerate(node.inputs) if index not in indices)
            yield start

    def _list_strip_counts(self, start: int, stop: int, size_limit: int) -> list[int]:
        """Omit the counts that exceed `size_limit` even without a halo."""
        region = self._operators[start:stop]
        result, largest_size = region[-1], max(compute_size(node.type) for node in region)
        if 2 * compute_size(result.type) > size_limit:  # the strips and their concatenation
            return []
        length = get_stored_shape(result.type)[select_axis(result)]
        return [count for count in _STRIP_COUNTS if count <= length and largest_size <= count * size_limit]

    def _estimate_tiling(self, start: int, stop: int, strip_count: int) -> _Estimate:
        if (key := (start, stop, strip_count)) not in self._estimates:
            self._estimates[key] = self._measure_tiling(*key)
        return self._estimates[key]

    def _measure_tiling(self, start: int, stop: int, strip_count: int) -> _Estimate:
        """Tile the region as a graph of its own, and add the activations that are live around it."""
        b, region = Builder(self._context), self._operators[start:stop]
        operands = dict.fromkeys(x for node in region for x in node.inputs if x not in region)
        inputs = {x: b.input(x.type) for x in operands if not x.is_constant and not x.type.results}
        result = tile_region(b, region, strip_count, lambda x: inputs.get(x, x))
        outputs = [result, *(inputs[x] for x in inputs if self._last_uses[x] >= stop)]
        graph = Graph({str(i): x for i, x in enumerate(inputs.values())}, {str(i): x for i, x in enumerate(outputs)})
        if not all(map(b.target.is_legal, filter(is_operator, graph))):
            return _Estimate(sys.maxsize, 0.0)
        outer_size = max(self._live_sizes[start] - sum(compute_size(x.type) for x in (region[0], *inputs)), 0)
        extra_size = sum(map(compute_persistent_size, graph)) - sum(map(compute_persistent_size, (*region, *operands)))
        extra_products = max(count_products(graph) - count_products(region), 0)
        cost = extra_size * self._byte_cost + extra_products * self._product_cost
        return _Estimate(outer_size + compute_peak_size(graph), cost)
