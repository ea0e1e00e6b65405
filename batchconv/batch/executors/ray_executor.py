"""The Ray executor. Each batch is one Ray task, which streams its results back."""

import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from batchconv._utils.progress import ProgressCallback, Waiting
from batchconv.batch.errors import RunError
from batchconv.batch.executors.executor import Completion
from batchconv.batch.executors.ray_node import NodeExpectations, check_node, run_batch
from batchconv.batch.records import Batch, Task, TaskResult

GPU_FRACTION = 0.25
_AUTOSCALER_MARGIN = 16  # the autoscaler sizes for submitted tasks, so submit more than can run
_CAPACITY_REFRESH_SECONDS = 5.0

# The scheduler handles retries: Ray would retry memory kills indefinitely. max_calls=0 reuses GPU workers.
_run_batch: Any = ray.remote(max_retries=0, max_calls=0)(run_batch)
_check_node: Any = ray.remote(num_cpus=0, max_retries=0)(check_node)


class Capacity(NamedTuple):
    """The resources of each live node, and of each node type that the autoscaler may launch."""

    nodes: Mapping[str, Mapping[str, float]]
    launchable: list[Mapping[str, float]]

    @staticmethod
    def from_cluster() -> "Capacity":
        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}  # type: ignore[no-untyped-call]
        config = ray._private.state.state.get_cluster_config()  # Ray has no public API for this
        groups = config.node_group_configs if config else []
        return Capacity(nodes, [dict(group.resources) for group in groups if group.max_count])

    @property
    def cpu_count(self) -> int:
        return int(sum(node.get("CPU", 0) for node in self.nodes.values()))

    def compute_request(self, batch: Batch) -> dict[str, float]:
        """Return the resources for `batch`, capped at what one node type offers so that it can be scheduled."""
        node_types = [node_type for node_type in (*self.nodes.values(), *self.launchable) if node_type.get("CPU")]
        gpu_node_types = [node_type for node_type in node_types if node_type.get("GPU")] if batch.gpu else []
        max_memory = max((node_type.get("memory", 0) for node_type in gpu_node_types or node_types), default=0)
        return {
            "num_cpus": 1,
            "num_gpus": GPU_FRACTION if gpu_node_types else 0,
            "memory": int(min(batch.memory, max_memory)),
        }


class _RunningBatch(NamedTuple):
    batch: Batch
    request: dict[str, float]
    outstanding: deque[str]


class RayExecutor:
    def __init__(
        self, max_concurrency: int | None, marker: str, sample_files: list[str], on_progress: ProgressCallback
    ) -> None:
        """Check that every node can read `marker`, a new file in the output directory, and `sample_files`."""
        self._max_concurrency = max_concurrency
        self._capacity, self._refresh_time = Capacity.from_cluster(), time.monotonic()
        self._running: dict[Any, _RunningBatch] = {}
        self._expectations = NodeExpectations.from_locations([marker])
        if not self._capacity.cpu_count:
            on_progress(Waiting("No node of the cluster has a CPU for tasks. Waiting for one to join."))
        self._check_nodes(NodeExpectations.from_locations([marker, *sample_files]))

    def _check_nodes(self, expectations: NodeExpectations) -> None:
        checks = [
            _check_node.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote(
                expectations
            )
            for node, resources in self._capacity.nodes.items()
            if resources.get("CPU")
        ]
        for check in checks:
            try:
                ray.get(check)
            except RayError as error:
                _raise_if_fatal(error)

    def count_slots(self) -> int:
        return self._max_concurrency or max(1, self._capacity.cpu_count)

    def get_submission_limit(self) -> int:
        return self._max_concurrency or 2 * self._capacity.cpu_count + _AUTOSCALER_MARGIN

    def submit(self, batch: Batch) -> None:
        request = self._capacity.compute_request(batch)
        tasks = batch.tasks if request["num_gpus"] else [_restrict_to_cpu(task) for task in batch.tasks]
        stream = _run_batch.options(**request).remote(tasks, self._expectations)
        self._running[stream] = _RunningBatch(batch, request, deque(task.name for task in tasks))

    def wait(self, timeout: float) -> list[Completion]:
        completions = (
            self._refresh_capacity() if time.monotonic() - self._refresh_time > _CAPACITY_REFRESH_SECONDS else []
        )
        ready, _ = ray.wait(list(self._running), timeout=timeout)
        if ready and len(self._running) > 1:
            ready, _ = ray.wait(list(self._running), num_returns=len(self._running), timeout=0)
        for stream in ready:
            completions += self._read_results(stream)
        return completions

    def _read_results(self, stream: Any) -> list[Completion]:
        batch, _, outstanding = self._running[stream]
        try:
            results = ray.get(next(stream))
        except RayError as error:
            _raise_if_fatal(error)
            # In a larger batch the responsible model is unknown, so each lost task is retried alone.
            if isinstance(error, OutOfMemoryError) and len(batch.tasks) == 1:
                results = [
                    TaskResult.from_failure("memory", "Ray killed the worker because the node ran out of memory")
                ]
            else:
                cause = "The Ray worker or node was lost"
                results = [TaskResult.from_failure("lost", cause, type(error).__name__) for _ in outstanding]
        if len(results) == len(outstanding):
            del self._running[stream]
        return [(outstanding.popleft(), task_result) for task_result in results]

    def _refresh_capacity(self) -> list[Completion]:
        """Update the capacity, and return to the scheduler the tasks whose request no node can satisfy any more."""
        self._capacity, self._refresh_time = Capacity.from_cluster(), time.monotonic()
        completions: list[Completion] = []
        for stream, (batch, request, outstanding) in list(self._running.items()):
            feasible_request = self._capacity.compute_request(batch)
            if any(feasible_request[name] < amount for name, amount in request.items()):
                ray.cancel(stream, force=True)
                del self._running[stream]
                completions += [(name, None) for name in outstanding]
        return completions

    def close(self) -> None:
        for stream in self._running:
            with suppress(RayError):
                ray.cancel(stream, force=True)
        self._running.clear()


def _restrict_to_cpu(task: Task) -> Task:
    """Return `task` with device="cpu" unless it sets a device. Ray leaves GPUs visible to every task."""
    return task._replace(options=task.options | {"device": "cpu"}) if "device" not in task.options else task


def _raise_if_fatal(error: RayError) -> None:
    """Raise `RunError` if `error` shows that a node cannot run batchconv. A lost worker or node is retried."""
    if isinstance(error, RayTaskError) and isinstance(error.cause, RunError):
        raise RunError(*error.cause.args) from error
    if isinstance(error, RayTaskError | ray.exceptions.RuntimeEnvSetupError):
        last_line = str(error).strip().splitlines()[-1]
        raise RunError(
            f"a Ray node cannot run batchconv: {last_line}. Install it on every node, or submit the job with "
            "--runtime-env jobs/runtime_env.yaml."
        ) from error
