import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from batchconv.interpreter.parallel import map_in_threads


@pytest.mark.parametrize("thread_count", [1, 3])
def test_results_keep_sample_order_and_blas_limit_is_restored(thread_count):
    with threadpool_limits(thread_count):
        expected_info = threadpool_info()
        assert list(map_in_threads(lambda x: x * x, range(10))) == [x * x for x in range(10)]
        assert threadpool_info() == expected_info


def test_threads_inherit_errstate_and_propagate_exceptions():
    with threadpool_limits(3), np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        list(map_in_threads(np.reciprocal, [np.ones(2), np.zeros(2)]))
