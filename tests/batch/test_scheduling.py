import pytest

from batchconv.batch.executors.ray_executor import GPU_FRACTION, Capacity
from batchconv.batch.executors.scheduler import PendingTask, Scheduler
from batchconv.batch.records import Batch, Task, TaskResult

MB, GB = 1 << 20, 1 << 30


def make_pending_task(name, size, **options):
    return PendingTask(Task(name, "", "", options, "", 1, None), size, retries=1)


class FakeExecutor:
    """Completes one batch per `wait`. `failures` maps a task name to the failures of its first attempts."""

    def __init__(self, **failures):
        self.failures, self.batches, self.open = failures, [], []

    def count_slots(self):
        return 2

    def get_submission_limit(self):
        return 3

    def submit(self, batch):
        self.batches.append(batch)
        self.open.append(batch)
        assert len(self.open) <= self.get_submission_limit()

    def wait(self, timeout):
        completions = []
        for task in self.open.pop(0).tasks:
            remaining = self.failures.get(task.name)
            completions.append(
                (
                    task.name,
                    TaskResult.from_failure(remaining.pop(0), "injected") if remaining else TaskResult("converted"),
                )
            )
        return completions

    def run(self, pending_tasks):
        return {
            name: task_result
            for finished in Scheduler(pending_tasks, self).iterate_results()
            for name, task_result in finished
        }


def test_large_models_run_first_and_small_models_are_batched():
    executor = FakeExecutor()
    pending_tasks = [
        *(make_pending_task(f"small{n}", 1000) for n in range(1000)),
        make_pending_task("big", 50 * MB),
        make_pending_task("huge", 2 * GB),
    ]
    assert len(executor.run(pending_tasks)) == 1002
    huge, big, *small = executor.batches
    assert [[task.name for task in batch.tasks] for batch in (huge, big)] == [["huge"], ["big"]]
    assert huge.memory > 2 * GB > big.memory > small[0].memory
    assert (len(small[0].tasks), len(small[-1].tasks)) == (32, 1)


@pytest.mark.parametrize(
    ("failures", "final", "attempts"),
    [
        (["refused"], "refused", 1),
        (["memory"], None, 2),
        (["timeout"] * 9, "timeout", 2),
        (["lost", "lost", "crash", "lost"], None, 5),
        (["lost"] * 99, "lost", 8),
    ],
)
def test_retries_are_bounded(failures, final, attempts):
    task_result = FakeExecutor(a=list(failures)).run([make_pending_task("a", MB)])["a"]
    assert (task_result.failure, task_result.attempts) == (final, attempts)


def test_the_second_attempt_gets_more_memory():
    executor = FakeExecutor(a=["memory"])
    executor.run([make_pending_task("a", MB)])
    assert executor.batches[1].memory == 4 * executor.batches[0].memory


@pytest.mark.parametrize(
    ("size", "options", "expected"),
    [
        (500 * MB, {}, False),
        (8 * GB, {}, True),
        (MB, {"device": "cuda"}, True),
        (MB, {"calibration": "x.npz"}, False),
        (50 * MB, {"calibration": "x.npz"}, True),
        (50 * MB, {"calibration": "x.npz", "device": "cpu"}, False),
    ],
)
def test_gpu_selection_by_size_and_options(size, options, expected):
    assert make_pending_task("a", size, **options).benefits_from_gpu is expected


CPU_NODE, GPU_NODE = {"CPU": 4, "memory": 8 * GB}, {"CPU": 4, "GPU": 1, "memory": 4 * GB}


@pytest.mark.parametrize(
    ("nodes", "launchable", "use_gpu", "gpus", "memory"),
    [
        ([CPU_NODE], [], True, 0, 8 * GB),
        ([CPU_NODE, GPU_NODE], [], False, 0, 8 * GB),
        ([CPU_NODE, GPU_NODE], [], True, GPU_FRACTION, 4 * GB),
        ([{"memory": 64 * GB}], [CPU_NODE, GPU_NODE], True, GPU_FRACTION, 4 * GB),
        ([{"memory": 64 * GB}], [], False, 0, 0),
    ],
)
def test_a_request_fits_a_live_or_launchable_node(nodes, launchable, use_gpu, gpus, memory):
    request = Capacity(dict(enumerate(nodes)), launchable).compute_request(Batch([], 16 * GB, use_gpu))
    assert request == {"num_cpus": 1, "num_gpus": gpus, "memory": memory}
