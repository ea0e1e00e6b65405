"""A CSV file with one sample in each row."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import TextIO

import numpy as np

from batchconv.diagnostics import DiagnosticError, format_names
from batchconv.ir.types import STRING
from batchconv.quantize.datasets.dataset import LABEL_KEYS, Dataset, ModelInputs, report_read_errors, reshape_values
from batchconv.quantize.datasets.sequence import Label
from batchconv.quantize.datasets.spool import Spool
from gpu_kernels import HostArray

_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")  # the comma is a decimal or a thousands separator


def open_csv(path: str, inputs: ModelInputs) -> Dataset:
    spool, labels = Spool[tuple[int, dict[str, HostArray]]](), list[Label]()
    with report_read_errors(path, csv.Error), open(path, encoding="utf-8-sig", newline="") as file:
        line_number = 1
        try:
            rows = _iterate_rows(file)
            line_number, first_row = next(rows, (1, []))
            parser = _RowParser(first_row, inputs)
            rows = rows if parser.has_header else itertools.chain([(line_number, first_row)], rows)
            for line_number, row in rows:
                spool.append((line_number, parser.parse_row(row)))
                if parser.label_column is not None:
                    label = row[parser.label_column]
                    labels.append(int(label) if label.isdecimal() else label)
            parser.check_decimal_separator()
        except DiagnosticError as error:
            raise DiagnosticError(f"{path!r}, line {line_number}: {error.reason}", error.hint) from error
        except UnicodeDecodeError as error:
            raise DiagnosticError(f"{path!r} is not UTF-8 text", "Save it as CSV UTF-8.") from error
    return Dataset(
        len(spool), lambda i: spool.read_item(i)[1], lambda i: f"{path}:{spool.read_item(i)[0]}", labels or None
    )


def _iterate_rows(file: TextIO) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row that is not blank."""
    first_line = re.sub(r'"[^"]*"', "", next((line for line in file if line.strip()), ""))
    file.seek(0)
    reader = csv.reader(file, delimiter=next((x for x in ";\t|" if x in first_line), ","), skipinitialspace=True)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield reader.line_num, cells


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True


class _RowParser:
    """Maps columns to inputs: by the header's names, or else all of them, in order, to the only input."""

    def __init__(self, first_row: list[str], inputs: ModelInputs) -> None:
        self._inputs, self._column_count = inputs, len(first_row)
        self._number_examples: dict[str, str] = {}  # by kind: "point", "comma" or "ambiguous"
        names = [cell for cell in first_row if cell and cell.lower() not in LABEL_KEYS]
        is_numbered = len(names) > 2 and names == list(map(str, range(len(names))))  # pandas' default header
        has_label = any(cell.lower() in LABEL_KEYS for cell in first_row)
        self._columns = {cell: [index] for index, cell in enumerate(first_row) if inputs.find_node(cell)}
        takes_text = any(node.dtype == STRING for node in map(inputs.find_node, inputs.required_names) if node)
        has_names = not takes_text and not any(map(_is_number, names))
        self.has_header = bool(not first_row or is_numbered or has_label or self._columns or has_names)
        header = first_row if self.has_header else []
        self.label_column = next(
            (index for index, x in enumerate(header) if x.lower() in LABEL_KEYS and x not in self._columns), None
        )
        if len(inputs.required_names) > 1 and not self._columns:
            raise DiagnosticError(f"the header must name the inputs {format_names(inputs.required_names)}")
        if not self._columns or (len(inputs.required_names) == 1 and len(names) > 1 and not takes_text):
            # A column without a name is pandas' index, or follows a trailing delimiter.
            indices = [index for index, cell in enumerate(first_row) if cell and index != self.label_column]
            self._columns = {inputs.get_sole_input("a CSV file")[0]: indices}

    def parse_row(self, row: list[str]) -> dict[str, HostArray]:
        if len(row) != self._column_count:
            raise DiagnosticError(
                f"the row has {len(row)} columns, and the first row has {self._column_count}",
                "Give one sample in each row, with at most a header above them.",
            )
        entry = {}
        for name, indices in self._columns.items():
            node = self._inputs.find_node(name)
            assert node is not None
            cells = [row[index] for index in indices]
            values = np.array(cells, STRING) if node.dtype == STRING else np.array(list(map(self._parse_number, cells)))
            entry[name] = reshape_values(values, name, node)
        return entry

    def _parse_number(self, cell: str) -> float:
        if "," in cell:
            self._number_examples["ambiguous" if _AMBIGUOUS_NUMBER.fullmatch(cell) else "comma"] = cell
        elif "." in cell:
            self._number_examples["point"] = cell
        try:
            return float(cell.replace(",", "."))
        except ValueError:
            hint = "Write plain numbers, such as 1234.5. Name a column of classes 'label' in the header."
            raise DiagnosticError(f"{cell!r} is not a number" if cell else "a cell is empty", hint) from None

    def check_decimal_separator(self) -> None:
        examples = self._number_examples
        if (cell := examples.get("comma") or examples.get("ambiguous")) and (
            "point" in examples or "comma" not in examples
        ):
            raise DiagnosticError(
                f"the file has the number {cell!r}, whose comma may be a decimal or a thousands separator",
                "Write numbers with a decimal point and no thousands separator.",
            )
