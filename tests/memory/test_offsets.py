"""Address assignment, against a comparison of all pairs."""

import itertools

import numpy as np
import pytest

from batchconv.memory.lifetimes import Extent, compute_live_sizes
from batchconv.memory.offsets import assign_addresses


@pytest.mark.parametrize("seed", range(5))
def test_live_extents_never_overlap(seed):
    random, blocks = np.random.default_rng(seed), []
    for start in random.integers(0, 40, 60).tolist():
        bounds = [0, *(16 * random.integers(1, 9, random.integers(1, 4)).cumsum()).tolist()]
        blocks.append([Extent(a, b - a, start, start + int(random.integers(9))) for a, b in itertools.pairwise(bounds)])
    addresses = assign_addresses(blocks)
    assert all(address >= 0 and address % 16 == 0 for address in addresses)
    extents = [x._replace(offset=x.offset + address) for block, address in zip(blocks, addresses) for x in block]
    for a, b in itertools.combinations(extents, 2):
        assert a.end < b.start or b.end < a.start or a.offset + a.size <= b.offset or b.offset + b.size <= a.offset


def test_chain_reaches_the_lower_bound():
    sizes = (16 * np.random.default_rng(0).integers(1, 99, 200)).tolist()
    blocks = [[Extent(0, size, time, time + 1)] for time, size in enumerate(sizes)]
    assert max(map(sum, zip(assign_addresses(blocks), sizes))) == max(compute_live_sizes(blocks))
