"""The result of a conversion, as plain data for `dataclasses.asdict` and JSON."""

from dataclasses import field

from batchconv.builder import Pass, RemarkLog
from batchconv.ir import Graph, Node
from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.ir.types import get_dtype_name


@fast_dataclass()
class Endpoint:
    name: str
    dtype: str
    shape: list[int] | None  # with -1 for an unknown dimension; None for an unknown rank

    @staticmethod
    def from_node(name: str, node: Node) -> "Endpoint":
        shape = [dim if isinstance(dim, int) else -1 for dim in node.shape]
        return Endpoint(name, get_dtype_name(node.dtype), shape if node.type.ranked else None)


@fast_dataclass()
class Signature:
    inputs: list[Endpoint]
    outputs: list[Endpoint]

    @staticmethod
    def from_graph(graph: Graph) -> "Signature":
        return Signature(
            *([Endpoint.from_node(*item) for item in side.items()] for side in (graph.inputs, graph.outputs))
        )


@fast_dataclass()
class PassReport:
    name: str
    did: dict[str, int]
    declined: list[str]

    @staticmethod
    def from_remarks(remarks: RemarkLog) -> list["PassReport"]:
        applied: dict[Pass, dict[str, int]] = {step: {} for step in Pass}
        for (step, description), count in remarks.applied_counts.items():
            if count:
                applied[step][description] = count
        return [PassReport(str(step), applied[step], list(remarks.missed_reasons.get(step, ()))) for step in applied]


@fast_dataclass()
class Verification:
    status: str  # "verified", "loaded" (it ran or loaded, but could not be compared) or "skipped"
    reference: str | None = None  # "source graph", "source file" or "recorded outputs"
    error: float | None = None  # the maximum absolute error, as a fraction of the maximum absolute expected value
    note: str = ""
    cut_short: bool = False  # a timeout or the available memory ended the comparison, so a retry may complete it


@fast_dataclass()
class CpuOperator:
    operator: str
    node: str
    reason: str  # why the accelerator leaves it to the CPU


@fast_dataclass()
class TargetReport:
    """How the file runs on its target. Counts are those of `runtime` if it ran, or else predictions."""

    name: str
    accelerator: str | None  # "GPU" or "NPU"
    interface_changes: list[str]
    operator_count: int
    cpu_operator_count: int = 0  # that fall back from the accelerator
    cpu_operators: list[CpuOperator] = field(default_factory=list)
    partition_count: int | None = None  # on the accelerator
    arena_bytes: int | None = None  # an arena size with which TFLite Micro loads and runs the file
    activation_bytes: int | None = None  # the part of it for activations and scratch buffers
    extra_arithmetic: float | None = None  # the multiplications that `max_arena` adds, as a fraction of the original
    measured_arena_bytes: int | None = None  # in use after `runtime` loaded the file; loading can need more
    runtime: str | None = None  # the name and version of the target's runtime, if it loaded the file
    error: float | None = None  # of the outputs on `runtime` relative to LiteRT's, if they were compared
    note: str = ""  # such as why `runtime` is None


@fast_dataclass()
class Result:
    output: str
    kind: str
    bytes: int
    seconds: float
    signatures: dict[str, Signature]
    operators: dict[str, int]
    verification: Verification
    backend: str  # "cupy" if any work ran on a GPU, else "numpy"
    work: dict[str, dict[str, int]]  # for each kind of array job, how many ran on each backend
    passes: list[PassReport]
    warnings: list[str]
    min_runtime: str | None = None  # the oldest TFLite release that loads the file
    quantization: dict[str, object] = field(default_factory=dict)
    # assets that the graph refers to and that were read, such as a vocabulary
    side_files: list[str] = field(default_factory=list)
    target: TargetReport | None = None  # None for target="cpu"
