"""A conversion loads only what its model needs."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from batchconv.readers.tensorflow.registry import IMPORTERS

MODEL = Path(__file__).parents[1] / "examples" / "zoo" / "image_classifier.pb"
LOADED_MODULES = ["batchconv.pipeline", "batchconv.readers.tensorflow.importers.convolutions"]
UNLOADED_MODULES = [
    "batchconv.batch",
    "batchconv.passes.float64",
    "batchconv.passes.int8_migration",
    "batchconv.passes.legalize.quantized",
    "batchconv.quantize",
    "batchconv.readers.keras",
    "batchconv.readers.tensorflow.bundle",
    "batchconv.readers.tensorflow.subgraph_selection",
    "batchconv.readers.tensorflow.importers.audio",
    "batchconv.verify",
    "difflib",
    "json",
]


def capture_output(program, *arguments):
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


@pytest.mark.parametrize("module", [*LOADED_MODULES, *UNLOADED_MODULES])
def test_the_listed_modules_exist(module):
    assert importlib.util.find_spec(module) is not None


def test_a_plain_conversion_imports_only_what_it_needs(tmp_path):
    program = "import sys, batchconv; batchconv.convert(*sys.argv[1:], verify=False); print(*sys.modules)"
    loaded = set(capture_output(program, MODEL, tmp_path / "m.tflite"))
    assert loaded.issuperset(LOADED_MODULES)
    assert loaded.intersection(UNLOADED_MODULES) == set()


def test_every_importer_is_found_by_its_name_alone():
    program = "import sys; from batchconv.readers.tensorflow.registry import IMPORTERS as I; "
    program += "print(*[op for op in sys.argv[1:] if op in I])"
    assert capture_output(program, *IMPORTERS, "Frobnicate") == list(IMPORTERS)
