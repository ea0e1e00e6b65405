"""Options that describe how an application prepares the input and interprets the output."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from batchconv.diagnostics import ConversionError, Origin, Problem
from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.options.field import option

NORMALIZE_HINT = (
    "Pass --normalize MEAN,STD as in training: 127.5,127.5 for [-1, 1], 0,255 for [0, 1], 0,1 for [0, 255]."
)


def _parse_normalize(text: str) -> list[Any]:
    import ast

    try:
        return list(ast.literal_eval(text.strip()))
    except (ValueError, SyntaxError, TypeError):
        raise ValueError(f"{text!r} is not of the form 127.5,127.5 or [124,116,104],[58,57,57]") from None


@fast_dataclass(kw_only=True)
class ApplicationOptions:
    labels: str | os.PathLike[str] | None = option(
        None, "store these class names, one per line, in the file's metadata", metavar="LABELS.txt"
    )
    normalize: Sequence[float | Sequence[float]] | None = option(
        None,
        "input = (pixel - MEAN) / STD, for calibration images and the file's metadata; per channel: [R,G,B],[R,G,B]",
        metavar="MEAN,STD",
        parse=_parse_normalize,
    )


class Normalization(NamedTuple):
    """The `normalize` option. Both fields have one value, or both have one for each channel."""

    mean: list[float]
    std: list[float]

    @staticmethod
    def from_option(value: Sequence[float | Sequence[float]], channel_count: int) -> "Normalization":
        """Raise `ConversionError` unless `value` is valid for an image of `channel_count` channels."""
        parts = [list(part) if isinstance(part, Sequence) else [part] for part in value]
        if len(parts) != 2:
            reason = f"expected MEAN,STD, or per channel [R,G,B],[R,G,B]; got {len(parts)} values"
        elif not {*map(len, parts)} <= {1, channel_count}:
            counts = f"{len(parts[0])} means and {len(parts[1])} standard deviations"
            reason = f"got {counts}, but the input's channel count is {channel_count}"
        elif not all(map(math.isfinite, parts[0] + parts[1])) or min(parts[1]) <= 0:
            reason = f"expected a finite mean and a positive standard deviation; got {value!r}"
        else:
            count = channel_count if any(len(set(part)) > 1 for part in parts) else 1
            return Normalization(*((part * count)[:count] for part in parts))
        raise ConversionError([Problem(Origin("normalize", "option"), reason)])
