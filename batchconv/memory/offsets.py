"""Assigns addresses to blocks, so that no two overlap while both are live."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from batchconv.memory.lifetimes import Block, Extent, compute_live_sizes

_MAX_ATTEMPTS = 24
_MAX_TOTAL_INSERTIONS = 6000  # a large graph gets fewer attempts


class Occupancy:
    """A segment tree over time. Each tree node holds address intervals, merged, as a sorted list of their bounds."""

    def __init__(self, last_time: int) -> None:
        self._leaf_count = 1 << last_time.bit_length()
        self._throughout = defaultdict[int, list[int]](list)  # occupied during the tree node's whole time range
        self._starting = defaultdict[int, list[int]](list)  # of the extents that start in that range

    def add_extent(self, extent: Extent, address: int) -> None:
        low = address + extent.offset
        for index in self._cover_range(extent):
            _add_interval(self._throughout[index], low, low + extent.size)
        for index in self._list_ancestors(extent.start):
            _add_interval(self._starting[index], low, low + extent.size)

    def list_conflicts(self, block: Block) -> list[tuple[int, int]]:
        """Return the open intervals of addresses at which `block` would overlap an occupied range."""
        conflicts: list[tuple[int, int]] = []
        for extent in block:
            lists = [self._throughout.get(index) for index in self._list_ancestors(extent.start)]
            lists += [self._starting.get(index) for index in self._cover_range(extent)]
            for bounds in filter(None, lists):
                conflicts += [
                    (low - extent.offset - extent.size, high - extent.offset)
                    for low, high in zip(bounds[::2], bounds[1::2])
                ]
        return conflicts

    def _list_ancestors(self, time: int) -> list[int]:
        return [(self._leaf_count + time) >> level for level in range(self._leaf_count.bit_length())]

    def _cover_range(self, extent: Extent) -> Iterator[int]:
        first, stop = self._leaf_count + extent.start, self._leaf_count + extent.end + 1
        while first < stop:
            if first & 1:
                yield first
            if stop & 1:
                yield stop - 1
            first, stop = (first + 1) >> 1, stop >> 1


def _add_interval(bounds: list[int], low: int, high: int) -> None:
    first, stop = bisect.bisect_left(bounds, low), bisect.bisect_right(bounds, high)
    bounds[first:stop] = [low] * (1 - first % 2) + [high] * (1 - stop % 2)


def find_lowest_address(conflicts: Iterable[tuple[int, int]]) -> int:
    address = 0
    for low, high in sorted(conflicts):
        if low >= address:
            break
        address = max(address, high)
    return address


def assign_addresses(blocks: Sequence[Block]) -> list[int]:
    """Return an address for each block: the best of a bounded number of greedy assignments."""
    lower_bound = max(compute_live_sizes(blocks))
    sizes = [max((extent.offset + extent.size for extent in block), default=0) for block in blocks]
    indices = [index for index, block in enumerate(blocks) if block]
    orders = [sorted(indices, key=lambda i: blocks[i][0].start), sorted(indices, key=lambda i: -sizes[i])]
    attempt_count = min(max(_MAX_TOTAL_INSERTIONS // (len(blocks) + 1), 4), _MAX_ATTEMPTS)
    # Filling both ends of the lower bound is optimal for a chain. A capacity of 0 fills from address 0 only.
    strategies = [(order, capacity) for capacity in (lower_bound, 0) for order in orders]
    results = []
    for attempt in range(attempt_count):
        order, capacity = strategies[attempt % len(strategies)]
        addresses = _assign_in_order(blocks, sizes, order, capacity)
        tops = [address + size for address, size in zip(addresses, sizes)]
        results.append((max(tops, default=0), addresses))
        if results[-1][0] <= lower_bound:
            break
        # The next attempt with this strategy starts with the blocks that did not fit.
        strategies[attempt % len(strategies)] = sorted(order, key=lambda i: tops[i] <= lower_bound), capacity
    return min(results)[1]


def _assign_in_order(blocks: Sequence[Block], sizes: Sequence[int], order: Sequence[int], capacity: int) -> list[int]:
    occupancy = Occupancy(max((extent.end for block in blocks for extent in block), default=0))
    addresses = [0] * len(blocks)
    for index in order:
        conflicts = occupancy.list_conflicts(blocks[index])
        address, highest = find_lowest_address(conflicts), capacity - sizes[index]
        if 0 < address <= highest:
            gap = find_lowest_address((highest - high, highest - low) for low, high in conflicts)
            address = highest - gap if gap < address else address
        addresses[index] = address
        for extent in blocks[index]:
            occupancy.add_extent(extent, address)
    return addresses
