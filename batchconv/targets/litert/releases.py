"""The first release of the runtime that runs an operator, and the restriction of a target to one release."""

import re
from functools import cache
from typing import NamedTuple

import batchconv.targets.litert.release_history as history
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, Node, Op
from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.ir.types import BOOL, U16, get_dtype_name

_INITIAL_MAX_RANK = 4
_UNVERSIONED_DTYPES = frozenset({BOOL, U16})


class Release(NamedTuple):
    major: int
    minor: int
    patch: int = 0

    @staticmethod
    @cache
    def parse(text: str) -> "Release":
        if not re.fullmatch(r"[12]\.[0-9]{1,3}(\.[0-9]{1,3})?", text):
            raise DiagnosticError(
                f"{text!r} is not a TensorFlow Lite release", "Pass a release number such as 2.13 or 2.9.1."
            )
        return Release(*map(int, text.split(".")))

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}.{self.patch}"


OLDEST, OFFSET_BUFFERS = Release.parse(history.OLDEST), Release.parse(history.OFFSET_BUFFERS)
DENSE_CHANNEL_SCALES = Release.parse(history.DENSE_CHANNEL_SCALES)
BLOCKWISE_WEIGHTS = Release.parse(history.BLOCKWISE_WEIGHTS)


@cache
def get_version_release(code: str, version: int) -> Release:
    """Return the first release that supports `version` of the builtin operator `code`."""
    releases = history.VERSIONS.get(code, "").split()
    releases += [release for release, codes in history.SINGLE_VERSIONS.items() if code in codes.split()]
    return Release.parse(releases[max(version, 1) - 1] if max(version, 1) <= len(releases) else history.NEWEST)


def get_rank_release(code: str, rank: int, broadcasts: bool) -> Release:
    """Return the first release whose kernel for `code` supports `rank`."""
    if rank <= _INITIAL_MAX_RANK or (releases := _get_rank_history(code, broadcasts)) is None:
        return OLDEST
    return Release.parse([*releases, history.HIGH_RANKS][min(rank - _INITIAL_MAX_RANK - 1, len(releases))])


def _get_rank_history(code: str, broadcasts: bool) -> list[str] | None:
    releases = (history.BROADCAST_RANKS if broadcasts and code not in history.RANKS else history.RANKS).get(code)
    return None if releases is None else releases.split()


def _is_broadcasting(node: Node) -> bool:
    return any(operand.shape != node.inputs[0].shape for operand in node.inputs)


def _get_rank(node: Node) -> int:
    result = node.type.results[0] if node.type.results else node
    return max(len(result.shape), len(node.inputs[0].shape)) if node.inputs else 0


def get_operand_release(node: Node) -> Release:
    """Return the first release that supports the ranks, dtypes and quantization of `node`, regardless of its
    version.
    """
    release = DENSE_CHANNEL_SCALES if _has_dense_channel_scales(node) else _get_node_rank_release(node)
    if _has_blockwise_weights(node):
        release = max(release, BLOCKWISE_WEIGHTS)
    for x in (node, *node.inputs[:1]):
        if x.dtype in _UNVERSIONED_DTYPES:
            release = max(release, get_dtype_release(node.op.name, x.dtype))
    return release


def get_dtype_release(code: str, dtype: DType) -> Release:
    """Return the first release whose kernel takes `dtype`, where the operator version does not determine it."""
    default = history.UINT16_TENSORS if dtype == U16 else history.OLDEST
    return Release.parse(history.DTYPE_RELEASES.get((code, get_dtype_name(dtype)), default))


def _has_blockwise_weights(node: Node) -> bool:
    quant = node.inputs[1].type.quant if len(node.inputs) > 1 else None
    return quant is not None and quant.block_size > 0


def _has_dense_channel_scales(node: Node) -> bool:
    quant = node.inputs[1].type.quant if len(node.inputs) > 1 else None
    return quant is not None and len(quant.scales) > 1 and node.op.encode().code == "FULLY_CONNECTED"


def _get_node_rank_release(node: Node) -> Release:
    rank = _get_rank(node)
    return (
        OLDEST if rank <= _INITIAL_MAX_RANK else get_rank_release(node.op.encode().code, rank, _is_broadcasting(node))
    )


@fast_dataclass()
class ReleaseRestriction:
    """The `Restriction` to the features of one runtime release."""

    release: Release
    name: str  # the release as the user wrote it

    def check_node(self, node: Node, version: int) -> None:
        if (builtin := node.op.encode()).custom_options is not None:
            return
        code = builtin.code
        if (required := _get_node_rank_release(node)) > self.release:
            subject = f"{code} on {_get_rank(node)} dimensions"
        elif (required := get_version_release(code, version)) > self.release:
            subject = f"{code} version {version}"
        elif _has_blockwise_weights(node) and (required := BLOCKWISE_WEIGHTS) > self.release:
            subject = f"{code} with blockwise int4 weights"
        elif (required := get_operand_release(node)) > self.release:
            is_per_channel = _has_dense_channel_scales(node)
            subject = f"{code} with a scale for each channel" if is_per_channel else f"{code} on {node.type}"
        else:
            return
        hint = f"Pass --target-runtime {required} or later."
        raise DiagnosticError(f"{subject} is not in runtime {self.name}", hint)

    def allows_dtype(self, op: Op, dtype: DType, version: int) -> bool:
        return max(get_version_release(op.name, version), get_dtype_release(op.name, dtype)) <= self.release

    def limit_rank(self, node: Node, max_rank: int) -> int:
        if self.release >= Release.parse(history.HIGH_RANKS):
            return max_rank
        if (releases := _get_rank_history(node.op.name, _is_broadcasting(node))) is None:
            return max_rank
        return min(max_rank, _INITIAL_MAX_RANK + sum(Release.parse(since) <= self.release for since in releases))
