"""LiteRT's interpreter with its default delegate, XNNPACK."""

from dataclasses import replace

from batchconv.targets.litert.kernels import KERNELS
from batchconv.targets.litert.releases import (
    DENSE_CHANNEL_SCALES,
    OFFSET_BUFFERS,
    Release,
    ReleaseRestriction,
    get_version_release,
)
from batchconv.targets.litert.versions import HYBRID_DENSE_PER_CHANNEL_VERSION
from batchconv.targets.target import Target, WorkaroundGroup

LITERT = Target(
    name="LiteRT",
    kernels=KERNELS,
    # An application can pass any LiteRT file to the GPU accelerator.
    workarounds=frozenset({WorkaroundGroup.BUILTIN_KERNELS, WorkaroundGroup.XNNPACK, WorkaroundGroup.GPU_ACCELERATOR}),
    max_dimension=2**31 - 1,
    supports_dense_channel_scales=True,
    supports_hybrid_dense_channel_scales=True,
    supports_offset_buffers=True,
)


def restrict_to_release(target: Target, release_name: str) -> Target:
    """Return `target` without what is newer than the release `release_name`, such as "2.13"."""
    release = Release.parse(release_name)
    has_hybrid_version = release >= get_version_release("FULLY_CONNECTED", HYBRID_DENSE_PER_CHANNEL_VERSION)
    return replace(
        target,
        restrictions=(*target.restrictions, ReleaseRestriction(release, release_name)),
        # Older int8 FULLY_CONNECTED kernels have the same operator version, and return zeros for such weights.
        supports_dense_channel_scales=target.supports_dense_channel_scales and release >= DENSE_CHANNEL_SCALES,
        supports_hybrid_dense_channel_scales=target.supports_hybrid_dense_channel_scales and has_hybrid_version,
        supports_offset_buffers=target.supports_offset_buffers and release >= OFFSET_BUFFERS,
    )
