"""Convert TensorFlow models to TFLite, with no TensorFlow."""

import importlib
from typing import TYPE_CHECKING, Any

from batchconv._utils.garbage_collection import disable_gc

if TYPE_CHECKING:
    from batchconv.api import convert
    from batchconv.diagnostics import ConversionError, Problem
    from batchconv.result import Result

__version__ = "0.3.0"
__all__ = ["ConversionError", "Problem", "Result", "convert"]

_EXPORT_MODULES = {"ConversionError": "diagnostics", "Problem": "diagnostics", "Result": "result", "convert": "api"}


def __getattr__(name: str) -> Any:
    # Imported lazily: worker processes and GPU machines import subpackages without having every dependency.
    if name == "lite":
        return importlib.import_module("batchconv.lite")
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'batchconv' has no attribute {name!r}")
    with disable_gc():
        return getattr(importlib.import_module(f"batchconv.{_EXPORT_MODULES[name]}"), name)
