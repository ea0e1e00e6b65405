import math

import numpy as np
import pytest

from gpu_kernels import OPERATIONS, Device, LazyConstant, MappedFile, Step, release_pages
from gpu_kernels.threads import run_tasks
from gpu_kernels.tiling import iterate_tiles

F32 = np.dtype(np.float32)


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (3, 5, 4), (2, 1, 31)])
@pytest.mark.parametrize("limit", [1, 4, 21, 1000])
def test_tiles_are_consecutive_ranges(shape, limit):
    array, position = np.arange(math.prod(shape)).reshape(shape), 0
    for start, index in iterate_tiles(shape, limit):
        elements = array[index].ravel()
        assert start == position and len(elements) <= limit
        assert elements.tolist() == list(range(start, start + len(elements)))
        position += len(elements)
    assert position == array.size


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("shape", "order"),
    [((1_200_001,), (0,)), ((1500, 701), (1, 0)), ((3, 3, 300, 257), (3, 0, 1, 2)), ((30000, 90), (1, 0))],
)
def test_tiled_results_match_numpy(shape, order, threads):
    source = np.random.default_rng(0).random(shape, F32).transpose(order)
    scales = np.arange(len(source), dtype=F32).reshape(-1, *[1] * (source.ndim - 1))
    constant = LazyConstant(source).append_step(Step("mul", F32, scales)).append_step(Step("sqrt", F32))
    expected, device = np.sqrt(source * scales), Device("cpu", threads)
    assert np.array_equal(device.evaluate(constant), expected)
    streamed = np.zeros(expected.size, F32)

    def sink(offset, tile):
        streamed[offset // 4 : offset // 4 + tile.size] = tile.ravel()

    device.stream([(constant, sink)])
    assert np.array_equal(streamed, expected.ravel())
    np.testing.assert_allclose(device.reduce("sum", constant, (0,)), expected.sum(0, np.float64, keepdims=True), 1e-12)


def test_sums_do_not_depend_on_thread_count():
    constant = LazyConstant(np.random.default_rng(0).normal(size=(1500, 2000)))
    assert len({Device("cpu", threads).reduce("sum", constant, (0,)).tobytes() for threads in (1, 2, 16)}) == 1


def test_no_task_starts_after_an_error():
    completed = []
    with pytest.raises(ZeroDivisionError):
        run_tasks([lambda: completed.append(1), lambda: 1 / 0, lambda: completed.append(3)], threads=1)
    assert completed == [1]
    assert run_tasks([lambda n=n: n for n in range(50)], threads=4) == list(range(50))


def test_error_functions_match_the_c_library():
    values = np.r_[np.linspace(-6, 25, 500), 1e-30, -1e-9]
    for name in ("erf", "erfc"):
        expected = [getattr(math, name)(x) for x in values]
        np.testing.assert_allclose(OPERATIONS[name].formula(np, values), expected, 1e-9)


def test_releasing_pages_preserves_contents(tmp_path):
    values = np.arange(100_000, dtype=F32)
    (tmp_path / "file").write_bytes(b"odd" + values.tobytes())
    mapped = MappedFile.open(tmp_path / "file").get_array_view(3, values.shape, F32)
    for array in (mapped[5000:], values):
        release_pages(array)
    assert np.array_equal(mapped, np.arange(100_000)) and np.array_equal(values, mapped)
