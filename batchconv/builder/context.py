"""The state that all builders of one conversion share."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import field
from enum import StrEnum
from functools import cached_property

from batchconv.diagnostics import Origin
from batchconv.interpreter import OpaqueOpRunner
from batchconv.ir import Node, TensorType
from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.options import Options
from batchconv.targets import Target, resolve_target
from gpu_kernels import Device

ReplacementHistory = list[dict[Node, Node]]  # for each sweep in order, the replacement of each node


class Pass(StrEnum):
    """The passes in the order in which they process a node, under TOCO's names where those exist."""

    RESOLVE_MODEL_FLAGS = "ResolveModelFlags"
    UNDO_WEIGHTS_SHUFFLING = "UndoWeightsShuffling"
    CHECK_VALID_SHAPE = "CheckValidShape"
    RESOLVE_GATHER_ATTRIBUTES = "ResolveGatherAttributes"
    PROPAGATE_ARRAY_DATA_TYPES = "PropagateArrayDataTypes"
    RESOLVE_CONSTANT_UNARY_OPERATOR = "ResolveConstantUnaryOperator"
    FOLD_CONSTANTS = "FoldConstants"
    RESOLVE_SYMBOLIC_SHAPES = "ResolveSymbolicShapes"
    SIMPLIFY = "Simplify"
    FUSE = "Fuse"
    LOWER = "Lower"
    MIGRATE_TO_INT8 = "MigrateToInt8"
    QUANTIZE = "Quantize"
    TILE = "Tile"
    MATCH_INTERFACE = "MatchInterface"
    CHECK_EACH_ARRAY = "CheckEachArray"


@fast_dataclass(frozen=False, eq=False)
class RemarkLog:
    """The applied and missed transformations of each pass, for `--explain` and the report."""

    applied_counts: Counter[tuple[Pass, str]] = field(default_factory=Counter)
    missed_reasons: defaultdict[Pass, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    warnings: dict[str, None] = field(default_factory=dict)
    # The declared type of each input whose unknown batch the target fixed.
    fixed_batch_inputs: dict[str, TensorType] = field(default_factory=dict)
    side_files: dict[str, None] = field(default_factory=dict)  # real paths of files that the graph itself names

    def record_applied(self, step: Pass, description: str, count: int = 1) -> None:
        self.applied_counts[step, description] += count

    def record_missed(self, step: Pass, origin: Origin, reason: str) -> None:
        self.missed_reasons[step][f"{origin}: {reason}"] = None

    def warn(self, message: str) -> None:
        """Record a warning, which is shown even without `--explain`."""
        self.warnings[message] = None


@fast_dataclass(frozen=False, eq=False)
class Context:
    options: Options = field(default_factory=Options)
    device: Device = field(default_factory=Device)
    remarks: RemarkLog = field(default_factory=RemarkLog)
    small_constants: dict[Hashable, Node] = field(default_factory=dict)
    folded_growth: int = 0  # elements that folding has added to those the source stores
    # sizes of large constants that have no stored data
    implicit_constant_sizes: dict[bytes, int] = field(default_factory=dict)
    opaque_op_runner: OpaqueOpRunner | None = None  # set while a .tflite source is quantized

    @cached_property
    def target(self) -> Target:
        """The target that `options` select."""
        return resolve_target(self.options)

    @property
    def can_promote_layers(self) -> bool:
        """Whether the accuracy guard may raise precisions. `integers_only` forbids floats, but not int16."""
        return not self.options.integers_only or self.target.requires_integers

    @property
    def recurrent_form(self) -> str | None:
        """The form of recurrent layers, or None to keep the source's."""
        return self.target.recurrent_form if self.options.recurrent == "auto" else self.options.recurrent
