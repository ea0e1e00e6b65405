"""The names of `tf.lite`, so that a script migrates by changing its import to `from batchconv import lite`."""

import importlib
from typing import Any

from batchconv.diagnostics import ConversionError as ConverterError
from batchconv.lite import constants
from batchconv.lite.converter import TFLiteConverter
from batchconv.lite.settings import OpsSet, Optimize, RepresentativeDataset, TargetSpec

TocoConverter = TFLiteConverter

__all__ = [
    "ConverterError",
    "OpsSet",
    "Optimize",
    "RepresentativeDataset",
    "TFLiteConverter",
    "TargetSpec",
    "TocoConverter",
    "constants",
]


def __getattr__(name: str) -> Any:
    if name != "Interpreter":
        raise AttributeError(f"module 'batchconv.lite' has no attribute {name!r}")
    return importlib.import_module("ai_edge_litert.interpreter").Interpreter
