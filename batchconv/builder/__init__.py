"""Node creation. Emitting a node infers its type, deduplicates, folds and rewrites it."""

from batchconv.builder.array_builder import Builder, Operand, Size
from batchconv.builder.context import Context, Pass, RemarkLog, ReplacementHistory

__all__ = ["Builder", "Context", "Operand", "Pass", "RemarkLog", "ReplacementHistory", "Size"]
