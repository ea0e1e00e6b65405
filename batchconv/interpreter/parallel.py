"""Evaluating independent samples in threads. NumPy releases the GIL, but only its BLAS calls use several cores."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

from batchconv.interpreter.batching import can_batch
from batchconv.ir import ContextualOp, Graph

_MAX_THREAD_COUNT = 4  # each thread holds the activations of one sample
_MIN_THREADED_COST = 1e7  # a cheaper sample spends most of its time holding the GIL


def should_use_threads(graph: Graph, sample_cost: float) -> bool:
    """Return whether `sample_cost` justifies threads, and evaluating `graph` on NumPy uses no interpreter state."""
    return (
        sample_cost >= _MIN_THREADED_COST
        and can_batch(graph)
        and not any(isinstance(node.op, ContextualOp) for node in graph.walk())
    )


def map_in_threads[S, R](function: Callable[[S], R], samples: Iterable[S]) -> Iterator[R]:
    """Yield the results of `function` in the order of `samples`, which only the calling thread reads.

    The threads replace BLAS's own, so `OMP_NUM_THREADS` limits them, and results do not depend on their count.
    """
    from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

    blas = ThreadpoolController().select(user_api="blas")
    thread_count = min([_MAX_THREAD_COUNT, *(library["num_threads"] for library in blas.info())])
    if thread_count <= 1:
        yield from map(function, samples)
        return
    with blas.limit(limits=1), ThreadPoolExecutor(thread_count) as executor:
        for group in itertools.batched(samples, thread_count):
            # the context holds the caller's np.errstate
            futures = [executor.submit(copy_context().run, function, sample) for sample in group]
            yield from [future.result() for future in futures]
