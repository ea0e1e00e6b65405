"""Deployment targets: legality, operator versions, dtype and rank limits, and the workarounds that each needs."""

from batchconv.options import Options
from batchconv.options.target import DEFAULT_ACCELERATOR, TargetName
from batchconv.targets.litert import LITERT, restrict_to_release
from batchconv.targets.target import Kernel, Target

__all__ = ["LITERT", "Kernel", "Target", "load_target", "resolve_target"]


def resolve_target(options: Options) -> Target:
    """Return the target that `options` select. Raises `DiagnosticError` if `target_runtime` is not a release number."""
    target = load_target(options.target, options.accelerator)
    return target if options.target_runtime is None else restrict_to_release(target, options.target_runtime)


def load_target(name: TargetName, accelerator: str | None = None) -> Target:
    """Return the target `name`, whose module is imported on first use."""
    match name:
        case "cpu":
            return LITERT
        case "gpu":
            from batchconv.targets.gpu import GPU

            return GPU
        case "micro":
            from batchconv.targets.micro import MICRO

            return MICRO
        case "ethos-u":
            from batchconv.targets.ethos_u import create_target

            return create_target(accelerator or DEFAULT_ACCELERATOR)
