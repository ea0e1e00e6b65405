"""Selection of the reference that an output is compared with. The comparisons are in `batchconv.verify`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from batchconv.diagnostics import ConversionError, Problem
from batchconv.interpreter import OpaqueOpRunner
from batchconv.ir import Model
from batchconv.ops.opaque import Opaque
from batchconv.pipeline import PipelineState, finalize_optimized_model
from batchconv.readers import Kind, create_file_origin
from batchconv.result import Verification
from batchconv.verify import verify
from batchconv.verify.dataflow import is_random_draw
from batchconv.verify.limits import TransientLimitError
from batchconv.verify.litert_process import enable_interpreter_reuse
from batchconv.verify.models_under_test import InterpretedGraph, WrittenFile, select_weakest_result
from batchconv.verify.reference_comparison import ReferenceComparison
from batchconv.verify.replacements import ReplacementIndex
from batchconv.writers.tflite import WrittenModel


def verify_tflite(state: PipelineState, path: Path, written: WrittenModel) -> Verification:
    files = _list_written_files(state.finished, state.matched, path, written)
    with enable_interpreter_reuse() if len(files) > 1 else nullcontext():
        verification = _compare_with_source(state, files)
    if state.options.require_verified and verification.status != "verified":
        reason = f"require_verified is set, and the verification status is {verification.status!r}: {verification.note}"
        hint = "Omit --require-verified to accept a file whose outputs were not all compared."
        error = ConversionError([Problem(create_file_origin(state.source.path), reason, hint)])
        raise error from TransientLimitError(verification.note) if verification.cut_short else None
    return verification


def _compare_with_source(state: PipelineState, files: list[WrittenFile]) -> Verification:
    from_file = state.source.kind is Kind.TFLITE and state.options.recorded is None
    file_verification = _compare_with_source_file(state, files) if from_file else None
    # Two files do not share their random draws, but the source graph can be fed those of the new file.
    if file_verification and (
        file_verification.status != "verified" or not any(map(is_random_draw, state.finished.walk()))
    ):
        return file_verification
    lossless = state.optimized if state.quantizes else None
    with _open_random_op_runner(state.finished) if file_verification else nullcontext() as opaque_op_runner:
        verification = verify(files, state.original, state.lineage, state.options, lossless, opaque_op_runner)
    return select_weakest_result([file_verification, verification]) if file_verification else verification


@contextmanager
def _open_random_op_runner(model: Model) -> Iterator[OpaqueOpRunner | None]:
    """Yield a runner for the opaque ops of `model` if all are random draws. Other opaque ops may keep state."""
    from batchconv.verify.opaque_ops import create_litert_op_runner
    from batchconv.writers.temporary_files import create_temporary_writer

    if not all(is_random_draw(node) for node in model.walk() if isinstance(node.op, Opaque)):
        yield None
        return
    with create_temporary_writer() as write:
        yield create_litert_op_runner(model, lambda part: write(part)[0])


def verify_graphdef(state: PipelineState) -> Verification:
    """Compare the optimized graph with the source graph. Running the written GraphDef would require TensorFlow."""
    (source,), (optimized,) = state.original.signatures.values(), state.optimized.signatures.values()
    replacements = ReplacementIndex(state.lineage)
    ReferenceComparison(source, InterpretedGraph(optimized), replacements).compare_with_reference()
    return Verification("skipped", note="only TensorFlow can run a GraphDef")


def _list_written_files(model: Model, matched: Model, path: Path, written: WrittenModel) -> list[WrittenFile]:
    """Return a `WrittenFile` for each signature of `model`. The file at `path` was written from `matched`."""
    files = []
    for key, graph in model.signatures.items():
        # renamed only if it is the sole one
        file_key = key if key in matched.signatures else next(iter(matched.signatures))
        signature = file_key, matched.signatures[file_key]
        files.append(WrittenFile(path, key, graph, written.tensors[file_key], signature, written.subgraphs))
    return files


def _compare_with_source_file(state: PipelineState, files: list[WrittenFile]) -> Verification | None:
    """Compare `files` with the source .tflite. Return None for an extracted subgraph or a partial signature."""
    from batchconv.readers.tflite.file import File
    from batchconv.verify.source_file import SourceSignature, verify_against_source_file
    from batchconv.writers.temporary_files import create_temporary_writer

    entries, sources = File(state.source.path).entries, {}
    for key, graph in state.finished.signatures.items():
        entry = entries[key]
        if entry.partial or graph.inputs.keys() != entry.inputs.keys() or graph.outputs.keys() - entry.outputs.keys():
            return None
        signature = key if entry.declared else ""
        sources[key] = SourceSignature(
            state.source.path, signature, list(entry.inputs), list(entry.outputs), state.as_read.signatures[key]
        )
    if not state.quantizes:
        return verify_against_source_file(sources, files, None, state.migration)
    lossless = finalize_optimized_model(state)
    with create_temporary_writer() as write:
        return verify_against_source_file(
            sources, files, _list_written_files(lossless, lossless, *write(lossless)), state.migration
        )
