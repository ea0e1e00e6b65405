"""Diagnostics and the exceptions that carry them. Any other exception during a conversion is an internal error."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

_MAX_LISTED_NAMES = 8

ProblemKind = Literal["missing_op", "other"]


class Origin(NamedTuple):
    """A source location: the node, file or option that a value or diagnostic comes from."""

    name: str
    op: str

    def __str__(self) -> str:
        return f"{self.op} {self.name!r}"


class Problem(NamedTuple):
    """A diagnostic: its source location, its cause, an optional hint for resolving it, and its category."""

    origin: Origin
    reason: str
    hint: str = ""
    kind: ProblemKind = "other"

    def __str__(self) -> str:
        return f"{self.origin}: {self.reason}. {self.hint}".strip()


class DiagnosticError(Exception):
    """A diagnostic without a source location. The traversal that catches it adds one, which gives a `Problem`."""

    kind: ProblemKind = "other"

    def __init__(self, reason: str, hint: str = "") -> None:
        super().__init__(reason, hint)
        self.reason, self.hint = reason, hint

    def to_problem(self, origin: Origin) -> Problem:
        return Problem(origin, self.reason, self.hint, self.kind)


class MissingOp(DiagnosticError):
    """batchconv has no importer for this op or layer type. Batch reports rank these by frequency."""

    kind = "missing_op"


class ConversionError(Exception):
    """Raised when a model cannot be converted. `problems` holds all diagnostics."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(dict.fromkeys(problems))
        super().__init__(self.problems)

    def __str__(self) -> str:
        groups: dict[tuple[str, str, str], list[str]] = {}
        for origin, reason, hint, _ in self.problems:
            groups.setdefault((origin.op, reason, hint), []).append(origin.name)
        lines = [
            f"{op} {format_names(names)}: {reason}. {hint}".strip() for (op, reason, hint), names in groups.items()
        ]
        if len(lines) == 1:
            return lines[0]
        return "\n  - ".join([f"{len(self.problems)} problems:", *lines])


def format_names(names: Sequence[str]) -> str:
    listed = ", ".join(map(repr, names[:_MAX_LISTED_NAMES]))
    return listed + (f" and {len(names) - _MAX_LISTED_NAMES} more" if len(names) > _MAX_LISTED_NAMES else "")


def suggest_close_match(name: str, candidates: Iterable[str]) -> str:
    """Return a hint with the closest match for `name` in `candidates`, or else a list of `candidates`."""
    import difflib

    names = list(candidates)
    by_lower_case = {candidate.lower(): candidate for candidate in names}
    if matches := difflib.get_close_matches(name.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[matches[0]]!r}?"
    return f"There are: {format_names(names)}." if names else ""
