"""Models under test: the written file in LiteRT, or a graph in the interpreter."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import field
from pathlib import Path
from typing import Any, Protocol

from batchconv.diagnostics import ConversionError, Origin, Problem
from batchconv.interpreter import InvalidValues, ResourceLimitError
from batchconv.ir import Graph, Node
from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.ir.types import BF16
from batchconv.ops.opaque import Opaque, VariableTensor
from batchconv.ops.state import AssignVariable, CallOnce
from batchconv.result import Verification
from batchconv.verify import litert_process
from batchconv.verify.input_generation import Feeds
from batchconv.verify.limits import VerificationTimeoutError
from batchconv.verify.litert_process import InferenceOutputs, RuntimeFailure
from batchconv.verify.litert_worker import Request
from batchconv.verify.session import VerificationSession
from gpu_kernels import get_default_thread_count

INTERNAL_ERROR_HINT = "This is a bug in batchconv or LiteRT, not in the model."


def create_verification_error(origin: Origin, reason: str, hint: str = "") -> ConversionError:
    return ConversionError([Problem(origin, f"verification failed: {reason}", hint)])


class ModelUnderTest(Protocol):
    graph: Graph
    session: VerificationSession
    tensors: Mapping[Node, int]  # the key of each intermediate tensor in the results of `run_request`

    def run(self, calls: list[Feeds], xnnpack: bool = True, tensors: Sequence[int] = ()) -> InferenceOutputs:
        """Return each call's outputs by name and `tensors` by index. If `calls` is empty, only load the model."""

    def begin(self, calls: list[Feeds]) -> AbstractContextManager[Callable[[], InferenceOutputs | None]]:
        """Start `calls`, which may be invalid.

        Yield a function that waits for the outputs, or returns None on failure.
        """

    def get_subgraph(self, graph: Graph) -> "ModelUnderTest | None":
        """Return a model that runs only the nested `graph`, or None if that is not possible."""


def create_unverified_result(status: str, reason: str | Exception, prefix: str = "") -> Verification:
    note = "there is not enough memory to run the model" if isinstance(reason, MemoryError) else str(reason)
    return Verification(
        status, note=prefix + note, cut_short=isinstance(reason, MemoryError | VerificationTimeoutError)
    )


def check_model_loads(model: ModelUnderTest, reason: str | Exception, xnnpack: bool = True) -> Verification:
    try:
        model.run([], xnnpack)
    except (ResourceLimitError, MemoryError) as error:
        return create_unverified_result("skipped", error)
    return create_unverified_result("loaded", reason)


def run_comparison(model: ModelUnderTest, comparison: Callable[[], Verification]) -> Verification:
    """Return the result of `comparison`, or only load `model` if its dtypes or a resource limit prevent that."""
    if any(x.dtype == BF16 or x.dtype.names for x in (*model.graph.inputs.values(), *model.graph.outputs.values())):
        return check_model_loads(model, "LiteRT's Python binding cannot pass the model's inputs or outputs")
    try:
        return comparison()
    except (ResourceLimitError, MemoryError) as error:
        reason = error.with_traceback(None)  # its frames hold the tensors
    return check_model_loads(model, reason)


def select_weakest_result(verifications: Sequence[Verification]) -> Verification:
    return max(
        verifications,
        key=lambda verification: (verification.status != "verified", verification.cut_short, verification.error or 0),
    )


def has_mutable_state(graph: Graph) -> bool:
    """Return whether a call of `graph` can change later results. An initializer gives every call the same state."""
    nodes = [x for node in graph if not isinstance(node.op, CallOnce) for x in (node, *list_nested_nodes(node))]
    return any(isinstance(node.op, AssignVariable | Opaque | VariableTensor) for node in nodes)


def list_nested_nodes(node: Node) -> list[Node]:
    return [nested for subgraph in node.op.subgraphs for nested in subgraph.walk()]


def _describe_runtime_failure(key: str, error: RuntimeFailure) -> ConversionError:
    return create_verification_error(Origin(key, "signature"), f"LiteRT cannot run the model: {error}")


@fast_dataclass(frozen=False, eq=False)
class WrittenFile:
    path: Path
    key: str
    graph: Graph
    tensors: Mapping[Node, int]
    # The key and graph as stored in the file, if `match` renamed the same nodes.
    matched: tuple[str, Graph] | None = None
    subgraphs: Mapping[Graph, tuple[int, Mapping[Node, int]]] = field(default_factory=dict)
    session: VerificationSession = field(default_factory=VerificationSession)

    def run(self, calls: list[Feeds], xnnpack: bool = True, tensors: Sequence[int] = ()) -> InferenceOutputs:
        try:
            return self._rename_outputs(
                litert_process.run_request(self._create_request(calls, xnnpack, tensors), self.session.deadline)
            )
        except RuntimeFailure as error:
            raise _describe_runtime_failure(self.key, error) from error

    def get_subgraph(self, graph: Graph) -> "_WrittenSubgraph | None":
        if graph not in self.subgraphs or any(x.dtype.names for x in graph.inputs.values()):
            return None
        return _WrittenSubgraph(self, graph, *self.subgraphs[graph], self.session)

    @contextmanager
    def begin(self, calls: list[Feeds]) -> Iterator[Callable[[], InferenceOutputs | None]]:
        def wait() -> InferenceOutputs | None:
            try:
                return self._rename_outputs(pending.receive_outputs())
            except RuntimeFailure:
                return None

        # BLAS and LiteRT both busy-wait, so they get disjoint shares of the cores.
        blas_thread_count = get_default_thread_count() // 2
        request = self._create_request(calls)._replace(threads=get_default_thread_count() - blas_thread_count)
        with (
            litert_process.PendingRequest(request, self.session.deadline) as pending,
            _set_blas_threads(blas_thread_count) if blas_thread_count else nullcontext(),
        ):
            yield wait

    def _create_request(self, calls: list[Feeds], xnnpack: bool = True, tensors: Sequence[int] = ()) -> Request:
        # The built-in kernels are authoritative, and use one thread: on more, the detection post-process loses boxes.
        threads = get_default_thread_count() if xnnpack else 1
        key, written = self.matched or (self.key, self.graph)
        calls = [_rename_keys(feeds, self.graph.inputs, written.inputs) for feeds in calls]
        reuse = litert_process.can_reuse_interpreters() and not has_mutable_state(self.graph)
        return Request(str(self.path.absolute()), key, calls, xnnpack, threads, tensors, reuse=reuse)

    def _rename_outputs(self, call_outputs: InferenceOutputs) -> InferenceOutputs:
        _, written = self.matched or (self.key, self.graph)
        if any(written.outputs.keys() - results.keys() for results in call_outputs):  # LiteRT truncates a name at a NUL
            raise RuntimeFailure("LiteRT's output names differ from the written names")
        return [_rename_keys(results, written.outputs, self.graph.outputs) for results in call_outputs]


@fast_dataclass(frozen=False, eq=False)
class _WrittenSubgraph:
    """A loop body or a branch of `file`, invoked directly."""

    file: WrittenFile
    graph: Graph
    index: int
    tensors: Mapping[Node, int]
    session: VerificationSession

    def run(self, calls: list[Feeds], xnnpack: bool = True, tensors: Sequence[int] = ()) -> InferenceOutputs:
        indexed_calls = [{self.tensors[x]: feeds[name] for name, x in self.graph.inputs.items()} for feeds in calls]
        outputs = {name: self.tensors[node] for name, node in self.graph.outputs.items()}
        request = self.file._create_request([], xnnpack, [*tensors, *outputs.values()])
        try:
            call_outputs = litert_process.run_request(
                request._replace(calls=indexed_calls, subgraph=self.index, reuse=False), self.session.deadline
            )
        except RuntimeFailure as error:
            raise _describe_runtime_failure(self.file.key, error) from error
        return [results | {name: results[index] for name, index in outputs.items()} for results in call_outputs]

    def begin(self, calls: list[Feeds]) -> AbstractContextManager[Callable[[], InferenceOutputs | None]]:
        return nullcontext(lambda: None)

    def get_subgraph(self, graph: Graph) -> "_WrittenSubgraph | None":
        return self.file.get_subgraph(graph)


def _set_blas_threads(count: int) -> AbstractContextManager[object]:
    from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

    limits: AbstractContextManager[object] = threadpool_limits(count, "blas")
    return limits


def _rename_keys(values: Mapping[Any, Any], old: Mapping[str, Node], new: Mapping[str, Node]) -> dict[Any, Any]:
    names = {node: name for name, node in old.items()}
    renamed = {name: values[names[node]] for name, node in new.items()}
    return {key: value for key, value in values.items() if key not in old} | renamed


class InterpretedGraph:
    def __init__(self, graph: Graph, session: VerificationSession | None = None) -> None:
        self.graph, self.session = graph, session or VerificationSession()
        self.tensors: Mapping[Node, int] = {node: index for index, node in enumerate(graph)}

    def run(self, calls: list[Feeds], xnnpack: bool = True, tensors: Sequence[int] = ()) -> InferenceOutputs:
        call_outputs: InferenceOutputs = []
        requested_indices = set(tensors)

        def record_tensor(node: Node, value: Any) -> Any:
            if (index := self.tensors.get(node)) in requested_indices:
                call_outputs[-1][index] = value
            return value

        interpreter = self.session.create_interpreter(record_tensor)
        try:
            for feeds in calls:
                call_outputs.append({})
                call_outputs[-1].update(zip(self.graph.outputs, interpreter.run(self.graph, list(feeds.values()))))
        except InvalidValues as error:
            raise create_verification_error(
                error.origin, f"the optimized graph cannot be evaluated: {error.reason}"
            ) from error
        return call_outputs

    def begin(self, calls: list[Feeds]) -> AbstractContextManager[Callable[[], InferenceOutputs | None]]:
        return nullcontext(lambda: None)

    def get_subgraph(self, graph: Graph) -> None:
        return None
