"""Keras's built-in layers, by family. Each module here is loaded, and registers its layers."""

import importlib
import pkgutil


def load_layers() -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
