"""The ordered list of passes between the reader and the writer."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from batchconv import readers
from batchconv._utils.logs import Logger
from batchconv.builder import Context, Pass, ReplacementHistory
from batchconv.diagnostics import ConversionError, DiagnosticError, Problem
from batchconv.file_errors import report_file_errors
from batchconv.interpreter import ResourceLimitError
from batchconv.ir import Graph, Model
from batchconv.ir.types import C128, F32, F64, I64, U8
from batchconv.ops.linear import WeightedOp
from batchconv.ops.narrowing import Narrow
from batchconv.options import Options
from batchconv.options.application import ApplicationOptions
from batchconv.options.quantization import QuantizationOptions
from batchconv.passes.canonicalize.rule_set import CANONICALIZE
from batchconv.passes.finalize.array_checks import check_each_array
from batchconv.passes.finalize.nonfinite_values import preserve_nonfinite_values
from batchconv.passes.finalize.output_separation import separate_outputs
from batchconv.passes.fuse.rule_set import FUSE
from batchconv.passes.lowering_rules import select_lowering_rules
from batchconv.passes.pass_manager import ModelPass, PassInsertion, insert_passes, run_passes
from batchconv.passes.rewriter import RuleSet, rewrite_model
from batchconv.passes.workarounds.xnnpack_window_checks import check_windows
from batchconv.targets.target import WorkaroundGroup
from batchconv.writers.atomic_write import write_atomically
from gpu_kernels import Device, HostArray

if TYPE_CHECKING:  # only models with float64 import this module
    from batchconv.passes.float64_narrowing import Losses

_logger = Logger(__name__)


class PipelineState:
    """The data that passes share, and the intermediate models that verification compares."""

    as_read: Model  # with the source's dtypes
    original: Model  # the reference of verification: as read, apart from dtypes that the options narrow
    optimized: Model  # fused and legalized, but not quantized
    finished: Model  # as written, with the source's interface
    matched: Model  # the same nodes, with the interface of `options.match`

    def __init__(self, source: readers.Source, context: Context) -> None:
        self.source, self.context, self.options = source, context, context.options
        self.quantizes = self.options.has_overrides(QuantizationOptions)
        self.quantization: dict[str, object] = {}  # the quantizer's report
        self.lineage = ReplacementHistory()  # from `original` to `optimized`, and on to `finished` unless `quantizes`
        # from `optimized` to int8, for a source that is already quantized
        self.migration: ReplacementHistory | None = None
        self.precision_losses: Losses = {}  # those that the recorded outputs must show to be harmless
        self.match_model: Model | None = None  # the interface of `options.match`
        self.extra_arithmetic: float | None = None  # that `options.max_arena` costs, as a fraction
        self._dump_indices = itertools.count()

    def dump_model(self, name: str, model: Model) -> None:
        """Write `model` into the `dump_graphviz` directory, if that option is set."""
        if (directory := self.options.dump_graphviz) is not None:
            from batchconv.writers.graphviz import write_graphviz

            path = Path(directory) / f"{next(self._dump_indices)}_{name}.dot"
            with report_file_errors(path), write_atomically(path) as temporary_path:
                write_graphviz(model, temporary_path)


def _is_tflite_output(model: Model, state: PipelineState) -> bool:
    return state.options.output_format == "tflite"


def _needs_legalization(model: Model, state: PipelineState) -> bool:
    return state.options.output_format != "graphdef"


def _needs_float64_narrowing(model: Model, state: PipelineState) -> bool:
    if not _is_tflite_output(model, state):
        return False
    nodes = list(model.walk())
    return not {F64, C128}.isdisjoint({node.dtype for node in nodes}) or Narrow in {type(node.op) for node in nodes}


def _needs_int64_narrowing(model: Model, state: PipelineState) -> bool:
    return not state.context.target.supports_int64 and any(node.dtype == I64 for node in model.walk())


def _has_illegal_uint8_layers(model: Model, state: PipelineState) -> bool:
    if state.source.kind is not readers.Kind.TFLITE or state.options.quantize is not None:
        return False
    if U8 in state.context.target.kernels["CONV_2D"].quantized:
        return False
    return any(node.dtype == U8 and node.type.quant and isinstance(node.op, WeightedOp) for node in model.walk())


def _needs_metadata(model: Model, state: PipelineState) -> bool:
    return _is_tflite_output(model, state) and state.options.has_overrides(ApplicationOptions)


def _needs_migration(model: Model, state: PipelineState) -> bool:
    if not state.quantizes:
        return False
    from batchconv.passes.int8_migration.migration import has_quantized_ops

    return has_quantized_ops(model)


def _needs_window_checks(model: Model, state: PipelineState) -> bool:
    return _is_tflite_output(model, state) and WorkaroundGroup.XNNPACK in state.context.target.workarounds


def _needs_bool_array_check(model: Model, state: PipelineState) -> bool:
    return _is_tflite_output(model, state) and not state.context.target.supports_bool_arrays


def _select_legalization_rules(state: PipelineState) -> list[RuleSet]:
    rule_sets = [select_lowering_rules(state.context.target.workarounds), CANONICALIZE]
    if state.options.target == "gpu":
        from batchconv.passes.gpu.rule_set import LOWER_FOR_GPU

        rule_sets.append(LOWER_FOR_GPU)
    if state.options.target != "cpu":
        from batchconv.passes.target_rules import LOWER_MISSING_OPS

        rule_sets.append(LOWER_MISSING_OPS)
    return rule_sets


def _has_remaining_illegal_ops(model: Model, state: PipelineState) -> bool:
    if state.options.target == "cpu" or not _needs_legalization(model, state):
        return False
    operators = (node for node in model.walk() if node.inputs and node.producer is node)
    return not all(map(state.context.target.is_legal, operators))


def _needs_quantized_legalization(model: Model, state: PipelineState) -> bool:
    if not _needs_legalization(model, state) or not (state.quantizes or state.source.kind is readers.Kind.TFLITE):
        return False  # no other reader creates quantized tensors
    from batchconv.passes.legalize.quantized import has_illegal_quantized_node

    return has_illegal_quantized_node(model, state.context.target)


def reject_uint8_source(model: Model, state: PipelineState) -> Model:
    """The migration rounds asymmetric weights again and so changes the outputs, which the user must request."""
    reason = f"the source has uint8 layers, and {state.context.target.name} has no uint8 kernels"
    hint = "Migrate the model with --quantize int8, which needs no calibration data."
    raise ConversionError([Problem(readers.create_file_origin(state.source.path), reason, hint)])


def narrow_float64(model: Model, state: PipelineState) -> Model:
    from batchconv.passes.float64_narrowing import prepare_model

    state.original, model, state.precision_losses = prepare_model(model, state.context, state.lineage)
    return model


def narrow_int64(model: Model, state: PipelineState) -> Model:
    from batchconv.passes.int64_narrowing import narrow_model

    state.original, model = narrow_model(model, state.context, state.lineage)
    return model


def fuse_ops(model: Model, state: PipelineState) -> Model:
    return rewrite_model(model, [CANONICALIZE, FUSE], state.context, state.lineage)


def select_recurrent_forms(model: Model, state: PipelineState) -> Model:
    from batchconv.passes.recurrent.forms import rewrite_recurrent_layers

    return rewrite_recurrent_layers(model, state.context, state.lineage)


def legalize_ops(model: Model, state: PipelineState) -> Model:
    return rewrite_model(model, _select_legalization_rules(state), state.context, state.lineage)


def lower_for_ethos_u(model: Model, state: PipelineState) -> Model:
    from batchconv.passes.legalize.ethos_u import LOWER_FOR_ETHOS_U, require_integer_model

    require_integer_model(model, state.options)
    return rewrite_model(model, [LOWER_FOR_ETHOS_U], state.context, state.lineage)


def record_optimized(model: Model, state: PipelineState) -> Model:
    state.optimized = model
    return model


def check_precision_losses(model: Model, state: PipelineState) -> Model:
    from batchconv.verify.float64_narrowing import check_recorded_outputs

    check_recorded_outputs(model, state.precision_losses, state.options.recorded)
    return model


def migrate_model(model: Model, state: PipelineState) -> Model:
    from batchconv.passes.int8_migration.migration import migrate_to_int8

    state.migration = []
    return migrate_to_int8(model, state.context, state.migration)


def quantize_model(model: Model, state: PipelineState) -> Model:
    from batchconv.quantize import quantize

    with ExitStack() as calibration:
        if state.source.kind is readers.Kind.TFLITE:
            from batchconv.verify.opaque_ops import create_litert_op_runner
            from batchconv.writers.temporary_files import create_temporary_writer

            write = calibration.enter_context(create_temporary_writer())
            state.context.opaque_op_runner = create_litert_op_runner(model, lambda part: write(part)[0])
            calibration.callback(setattr, state.context, "opaque_op_runner", None)
        model, state.quantization = quantize(model, state.context, state.original, state.lineage, _generate_inputs)
    return model


def legalize_quantized_ops(model: Model, state: PipelineState) -> Model:
    from batchconv.passes.legalize.quantized import LEGALIZE_QUANTIZED

    lineage = state.migration if state.quantizes else state.lineage
    rule_sets = [LEGALIZE_QUANTIZED, *_select_legalization_rules(state)]
    return rewrite_model(model, rule_sets, state.context, [] if lineage is None else lineage)


def legalize_remaining_ops(model: Model, state: PipelineState) -> Model:
    from batchconv.passes.target_rules import LOWER_AFTER_QUANTIZATION

    lineage = state.migration if state.quantizes else state.lineage
    rule_sets = [LOWER_AFTER_QUANTIZATION, *_select_legalization_rules(state)]
    return rewrite_model(model, rule_sets, state.context, [] if lineage is None else lineage)


def lower_npu_only_ops(model: Model, state: PipelineState) -> Model:
    """Legalize for TFLite Micro the float nodes that only the NPU could have run, had they been quantized."""
    context = replace(state.context, options=replace(state.options, target="micro", accelerator=None))
    if all(node.dtype != F32 or not node.inputs or context.target.is_legal(node) for node in model.walk()):
        return model
    return rewrite_model(model, _select_legalization_rules(state), context, [] if state.quantizes else state.lineage)


def remove_scalar_reshapes(model: Model, state: PipelineState) -> Model:
    from batchconv.passes.gpu.rule_set import REMOVE_SCALAR_RESHAPES

    return rewrite_model(model, [REMOVE_SCALAR_RESHAPES], state.context, [] if state.quantizes else state.lineage)


def correct_nonfinite_values(model: Model, state: PipelineState) -> Model:
    lineage = [] if state.quantizes else state.lineage
    return model.map_signatures(lambda graph: preserve_nonfinite_values(graph, state.context, lineage))


def separate_model_outputs(model: Model, state: PipelineState) -> Model:
    return model.map_signatures(lambda graph: separate_outputs(graph, state.context))


def add_window_checks(model: Model, state: PipelineState) -> Model:
    return model.map_signatures(lambda graph: check_windows(graph, state.context))


def check_arrays(model: Model, state: PipelineState) -> Model:
    check_each_array(model, state.context)
    return model


def reject_bool_arrays(model: Model, state: PipelineState) -> Model:
    from batchconv.passes.legalize.ethos_u import check_bool_arrays

    check_bool_arrays(model, state.context)
    return model


def tile_convolutions(model: Model, state: PipelineState) -> Model:
    from batchconv.passes.tiling.arena_fitting import fit_arena

    assert state.options.max_arena is not None
    lineage = state.migration if state.quantizes else state.lineage
    model, state.extra_arithmetic = fit_arena(
        model, state.options.max_arena, state.context, [] if lineage is None else lineage
    )
    return model


def record_finished(model: Model, state: PipelineState) -> Model:
    state.finished = model
    return model


def match_model_interface(model: Model, state: PipelineState) -> Model:
    from batchconv.passes.finalize.interface_matching import match_interface

    assert state.match_model is not None
    return match_interface(model, state.match_model, state.context)


def add_model_metadata(model: Model, state: PipelineState) -> Model:
    from batchconv.writers.metadata import add_metadata

    return add_metadata(model, state.context)


# Graphviz output skips these, so that it can show a model that LiteRT cannot run.
_FINALIZATION: tuple[ModelPass[PipelineState], ...] = (
    ModelPass(correct_nonfinite_values, _is_tflite_output),
    ModelPass(separate_model_outputs, _is_tflite_output),
    ModelPass(add_window_checks, _needs_window_checks),
    ModelPass(check_arrays, _is_tflite_output),
)

PIPELINE: tuple[ModelPass[PipelineState], ...] = (
    ModelPass(reject_uint8_source, _has_illegal_uint8_layers),
    ModelPass(narrow_int64, _needs_int64_narrowing),
    ModelPass(narrow_float64, _needs_float64_narrowing),
    ModelPass(fuse_ops, dump_name=Pass.FUSE),
    ModelPass(select_recurrent_forms, lambda _, state: state.context.recurrent_form is not None),
    ModelPass(legalize_ops, _needs_legalization, Pass.LOWER),
    ModelPass(lower_for_ethos_u, lambda _, state: state.context.target.requires_integers, Pass.LOWER),
    ModelPass(record_optimized),
    ModelPass(check_precision_losses, lambda _, state: bool(state.precision_losses)),
    ModelPass(migrate_model, _needs_migration, Pass.MIGRATE_TO_INT8),
    ModelPass(quantize_model, lambda _, state: state.quantizes and state.migration is None, Pass.QUANTIZE),
    ModelPass(legalize_remaining_ops, _has_remaining_illegal_ops, Pass.LOWER),
    ModelPass(legalize_quantized_ops, _needs_quantized_legalization, Pass.LOWER),
    ModelPass(lower_npu_only_ops, lambda _, state: state.context.target.requires_integers),
    ModelPass(remove_scalar_reshapes, lambda _, state: state.options.target == "gpu"),
    *_FINALIZATION,
    ModelPass(reject_bool_arrays, _needs_bool_array_check),
    ModelPass(tile_convolutions, lambda _, state: state.options.max_arena is not None, Pass.TILE),
    ModelPass(record_finished),
    ModelPass(match_model_interface, lambda _, state: state.match_model is not None, Pass.MATCH_INTERFACE),
    ModelPass(add_model_metadata, _needs_metadata),
)

# The additional passes of a target, by the `target` option. They are here because `targets` cannot import passes.
TARGET_PASSES: Mapping[str, Sequence[PassInsertion[PipelineState]]] = {}


def run_pipeline(source: readers.Source, options: Options) -> PipelineState:
    """Read `source`, and run `PIPELINE` and the target's passes on it. Raises `ConversionError` if a step fails."""
    state = PipelineState(source, Context(options, Device(options.device)))
    if options.match is not None:
        state.match_model = _read_match_model(Path(options.match))
    with _logger.log_duration("read"):
        state.as_read = state.original = readers.read(source, options, state.context)
    state.dump_model("Read", state.original)
    passes = insert_passes(PIPELINE, TARGET_PASSES.get(options.target, ()))
    state.matched = run_passes(passes, state.original, state, state.dump_model)
    return state


def finalize_optimized_model(state: PipelineState) -> Model:
    """Return `state.optimized` ready to be written unquantized, for the current runtime."""
    default_state = PipelineState(state.source, Context(device=state.context.device))
    return run_passes(_FINALIZATION, state.optimized, default_state, default_state.dump_model)


def _generate_inputs(graph: Graph) -> Iterator[dict[str, HostArray]]:
    """Yield the verifier's generated inputs for the accuracy guard, or none if they would be too large."""
    from batchconv.verify.input_generation import generate_random_inputs

    with suppress(ResourceLimitError):
        yield from generate_random_inputs(graph)


def _read_match_model(path: Path) -> Model:
    from batchconv.readers.tflite.interface import read_interface

    with report_file_errors(path):
        if not path.is_file():
            raise DiagnosticError("the path in the match option is not a regular file")
        return read_interface(path)
