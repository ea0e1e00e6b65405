"""Splitting calibration data, so that accuracy is measured on samples that calibration did not see."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from batchconv.interpreter.cost_model import get_known_size
from batchconv.ir import Graph
from batchconv.quantize.datasets.sequence import Label, concatenate_samples, get_labels, select_samples
from batchconv.quantize.samples import Sample, subsample_evenly

_PREFERRED_VALUE_COUNT = 32  # held-out values of the smallest output
_MAX_HELD_OUT_COUNT = 256


@dataclass(frozen=True)
class EvaluationSet:
    """The samples that the accuracy guard evaluates."""

    held_out: Sequence[Sample]
    calibrated: Sequence[Sample] = field(default_factory=list)
    # A softmax rarely has a tie of its best two classes, so a tie may have this many times the noise.
    tie_allowance: float = 10
    labels: Sequence[Label] | None = None  # of `held_out`

    def __len__(self) -> int:
        return len(self.held_out) + len(self.calibrated)

    def get_samples(self) -> Sequence[Sample]:
        return concatenate_samples(self.held_out, self.calibrated)

    def select_subset(self, count: int) -> "EvaluationSet":
        """Return at most `count` samples, taking `held_out` before `calibrated`."""
        held_out = subsample_evenly(self.held_out, count)
        calibrated = subsample_evenly(self.calibrated, count - len(held_out))
        labels = self.labels and subsample_evenly(self.labels, count)
        return replace(self, held_out=held_out, calibrated=calibrated, labels=labels)


def hash_sample(sample: Sample) -> bytes:
    digest = hashlib.sha256()
    for array in sample:
        digest.update(repr(array.shape).encode())
        if array.dtype.hasobject:
            digest.update(repr(array.tolist()).encode())
        else:
            digest.update((array + 0).tobytes())  # adding 0 turns -0.0 into 0.0
    return digest.digest()


def split_samples(graph: Graph, samples: Sequence[Sample]) -> EvaluationSet:
    """Hold out a quarter of the distinct samples, or up to half if an output has few values.

    All copies of a sample go to the same side. The choice is seeded, and not periodic, because data can be.
    """
    digests = list(map(hash_sample, samples))
    distinct = list(dict.fromkeys(digests))
    output_size = max(min(map(get_known_size, graph.outputs.values()), default=1), 1)
    count = max(len(distinct) // 4, math.ceil(_PREFERRED_VALUE_COUNT / output_size))
    count = min(count, len(distinct) // 2, _MAX_HELD_OUT_COUNT)
    edges = np.arange(count + 1) * len(distinct) // max(count, 1)
    chosen = {distinct[index] for index in np.random.default_rng(0).integers(edges[:-1], edges[1:])}
    held_out = select_samples(samples, (index for index, digest in enumerate(digests) if digest in chosen))
    calibrated = select_samples(samples, (index for index, digest in enumerate(digests) if digest not in chosen))
    return EvaluationSet(held_out, calibrated, labels=get_labels(held_out))
