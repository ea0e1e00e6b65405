"""Writes docs/ops.md from the importers and the ops' kernel tables: `python scripts/generate_ops_page.py`."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from batchconv.ir import DType
from batchconv.ir.types import get_dtype_name
from batchconv.ops.control import Copy
from batchconv.readers.tensorflow.registry import IMPORTERS
from batchconv.targets import LITERT

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"

_HEADER = """\
# Supported ops

`python scripts/generate_ops_page.py` writes this page from the code. [Array and math ops](arrays.md) says how the
dtypes and ranks that LiteRT lacks are computed.

## TensorFlow ops

These {count} ops have importers. Constants, placeholders, variables, function calls and control flow are also read,
as part of the graph's structure.

| Family | Ops |
|---|---|
"""
_OPERATORS_HEADER = """
## LiteRT operators

The dtypes for which batchconv writes each operator. Ops that only move data take quantized tensors of the same dtypes.

| Operator | Dtypes | Quantized |
|---|---|---|
"""


def _group_importers_by_family() -> dict[str, list[str]]:
    families = defaultdict(list)
    for name, importer in sorted(IMPORTERS.items()):
        families[importer.function.__module__.rpartition(".")[2]].append(name)
    families["one to one"] = families.pop("registry")
    return dict(sorted(families.items()))


def _format_dtypes(dtypes: Iterable[DType]) -> str:
    return ", ".join(sorted(map(get_dtype_name, dtypes)))


def render() -> str:
    rows = [
        f"| {family.replace('_', ' ')} | {', '.join(names)} |\n"
        for family, names in _group_importers_by_family().items()
    ]
    kernels = {name: row for name, row in LITERT.kernels.items() if row.dtypes and name != Copy.name}
    table = [
        f"| {name} | {_format_dtypes(row.dtypes)} | {_format_dtypes(row.quantized)} |\n"
        for name, row in sorted(kernels.items())
    ]
    return "".join([_HEADER.format(count=len(IMPORTERS)), *rows, _OPERATORS_HEADER, *table])


if __name__ == "__main__":
    PAGE.write_text(render())
