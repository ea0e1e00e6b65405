"""Changes in metadata, and in what a file requires of a device: runtime release, storage and accelerator support."""

from collections.abc import Iterator

from batchconv.comparison.model_file import ModelFile
from batchconv.comparison.result import Change, ChangeKind
from batchconv.interpreter import ResourceLimitError
from batchconv.options import Options
from batchconv.options.target import DEFAULT_ACCELERATOR
from batchconv.readers.tflite.model import POSITIONAL_METADATA, RECOMPUTED_METADATA
from batchconv.targets.litert.releases import Release
from batchconv.verify.target_process import RuntimeUnavailableError, TargetFailure, run_on_target

# These describe one conversion, and applications do not read them.
_IGNORED_METADATA = (*RECOMPUTED_METADATA, *POSITIONAL_METADATA, "CONVERSION_METADATA", "keep_stablehlo_constant")


def find_metadata_changes(old: ModelFile, new: ModelFile) -> Iterator[Change]:
    metadata = {name: data for name, data in old.metadata.items() if name not in _IGNORED_METADATA}
    for description, before, after in (
        ("metadata", metadata, new.metadata),
        ("associated file", old.associated_files, new.associated_files),
    ):
        for name, data in before.items():
            if after.get(name) != data:
                change = "has different contents" if name in after else "was removed"
                yield Change(ChangeKind.METADATA, f"the {description} {name!r} {change}")


def find_requirement_changes(old: ModelFile, new: ModelFile, max_size_growth: float) -> Iterator[Change]:
    before, after = old.summary, new.summary
    if Release.parse(after.min_runtime) > Release.parse(before.min_runtime):
        yield Change(ChangeKind.RUNTIME, f"the minimum runtime rose from {before.min_runtime} to {after.min_runtime}")
    yield from _find_growth("file size", before.bytes, after.bytes, max_size_growth)


def find_target_changes(old: ModelFile, new: ModelFile, options: Options, max_size_growth: float) -> Iterator[Change]:
    """Load both files in the runtime of `options.target`."""
    target, npu = options.target, options.accelerator or DEFAULT_ACCELERATOR
    after = None
    try:
        after = run_on_target(target, new.path, npu=npu)
        before = run_on_target(target, old.path, npu=npu)
    except TargetFailure as failure:
        if after is None:  # otherwise only the old file is rejected, which is an improvement
            yield Change(ChangeKind.DELEGATION, f"the runtime of target {target!r} rejects the new file: {failure}")
        return
    except (RuntimeUnavailableError, ResourceLimitError, MemoryError) as error:
        reason = str(error) or "there is not enough memory"
        yield Change(ChangeKind.UNVERIFIED, f"the files were not compared on target {target!r}: {reason}")
        return
    for description, old_count, new_count in (
        ("operators on the CPU", before.cpu_operator_count, after.cpu_operator_count),
        ("delegated partitions", before.partition_count or None, after.partition_count),
    ):
        if old_count is not None and new_count is not None and new_count > old_count:
            detail = f"on target {target!r}, the number of {description} rose from {old_count} to {new_count}"
            yield Change(ChangeKind.DELEGATION, detail)
    if before.partition_count and after.partition_count == 0:
        yield Change(ChangeKind.DELEGATION, f"on target {target!r}, no operator is delegated any more")
    if before.arena_bytes and after.arena_bytes:
        yield from _find_growth("arena size", before.arena_bytes, after.arena_bytes, max_size_growth)


def _find_growth(description: str, before: int, after: int, max_growth: float) -> Iterator[Change]:
    if after > before * (1 + max_growth):
        detail = f"the {description} grew by {after / before - 1:.1%}, from {before:,} to {after:,} bytes"
        yield Change(ChangeKind.SIZE, detail)
