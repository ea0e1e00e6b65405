"""The lazy sequence of samples that calibration and the accuracy guard consume."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import overload

from gpu_kernels import HostArray

Sample = list[HostArray]  # in the order of the graph's inputs
Shapes = tuple[tuple[int, ...], ...]
Label = int | str  # a class index, or a class name

# A typical calibration set is decoded once. The memory of a larger one does not depend on its size.
_MAX_CACHED_COUNT, _MAX_CACHED_BYTES = 128, 128 << 20


class SampleReader:
    """Reads samples by their index in the user's data, and caches the first ones. Threads can share it."""

    def __init__(self, read: Callable[[int], Sample], labels: Sequence[Label] | None = None) -> None:
        self._read, self.labels = read, labels
        self._cache: dict[int, Sample] = {}
        self._cached_bytes = 0
        self._shapes: dict[int, Shapes] = {}
        self._interned_shapes: dict[Shapes, Shapes] = {}

    def read_sample(self, index: int) -> Sample:
        if (sample := self._cache.get(index)) is None:
            sample = self._read(index)
            shapes = tuple(array.shape for array in sample)
            self._shapes[index] = self._interned_shapes.setdefault(shapes, shapes)
            if len(self._cache) < _MAX_CACHED_COUNT and self._cached_bytes < _MAX_CACHED_BYTES:
                self._cache[index] = sample
                self._cached_bytes += sum(array.nbytes for array in sample)
        return sample

    def get_shapes(self, index: int) -> Shapes:
        if index not in self._shapes:
            self.read_sample(index)
        return self._shapes[index]


class Samples(Sequence[Sample]):
    """A view of the samples at `indices`. Indexing reads a sample, and raises `ConversionError` if that is invalid.

    Slices are views too. Do not modify a sample's arrays.
    """

    def __init__(self, reader: SampleReader, indices: Sequence[int]) -> None:
        self._reader, self._indices = reader, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[Sample]:
        return map(self._reader.read_sample, self._indices)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> "Samples": ...
    def __getitem__(self, index: int | slice) -> "Sample | Samples":
        if isinstance(index, slice):
            return Samples(self._reader, self._indices[index])
        return self._reader.read_sample(self._indices[index])

    @property
    def labels(self) -> list[Label] | None:
        """The ground truth of each sample, if the data has labels."""
        labels = self._reader.labels
        return None if labels is None else [labels[index] for index in self._indices]


def get_labels(samples: Sequence[Sample]) -> list[Label] | None:
    return samples.labels if isinstance(samples, Samples) else None


def select_samples(samples: Sequence[Sample], indices: Iterable[int]) -> Sequence[Sample]:
    """Return the `samples` at `indices`, without reading them."""
    if isinstance(samples, Samples):
        return Samples(samples._reader, [samples._indices[index] for index in indices])
    return [samples[index] for index in indices]


def concatenate_samples(first: Sequence[Sample], second: Sequence[Sample]) -> Sequence[Sample]:
    """Return `first` followed by `second`, without reading views of the same data."""
    if not first or not second:
        return first or second
    if isinstance(first, Samples) and isinstance(second, Samples) and first._reader is second._reader:
        return Samples(first._reader, [*first._indices, *second._indices])
    return [*first, *second]


def list_shapes(samples: Sequence[Sample]) -> list[Shapes]:
    """Return the array shapes of each of `samples`, reading only those that were never read."""
    if isinstance(samples, Samples):
        return list(map(samples._reader.get_shapes, samples._indices))
    return [tuple(array.shape for array in sample) for sample in samples]
