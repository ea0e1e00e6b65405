"""`.h5` and `.keras` files of Keras 2 and 3, read without Keras. No code from a file is ever run."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from batchconv.builder import Context
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Model
from batchconv.options import Options
from batchconv.readers.interface import reject_options
from batchconv.readers.keras.endpoints import read_graph
from batchconv.readers.keras.files import KerasFile, open_file
from batchconv.readers.keras.registry import translate_config_errors
from batchconv.readers.keras.structure import Layer, parse_layer
from batchconv.readers.keras.weights import bind_weights
from batchconv.readers.kinds import Source


@contextmanager
def open_model(path: Path) -> Iterator[tuple[KerasFile, Layer]]:
    """Open `path`, and yield the file and its model with no weights bound."""
    file = open_file(path)
    with closing(file.weights), translate_config_errors():
        yield file, parse_layer(file.config, keras3=file.version >= (3, 0))


def read(source: Source, options: Options, context: Context) -> Model:
    reject_options(options, "a Keras file", "signatures", "tags", "constants", "rnn_states")
    with open_model(source.path) as (file, model):
        if model.network is None:
            raise DiagnosticError(
                f"the file contains the subclassed model {model.kind!r}, whose code is not in the file",
                "Export it from Keras as a SavedModel, with `model.export(directory)`, and convert that.",
            )
        graph = read_graph(model.network, file, bind_weights(model, file), options, context)
    return Model({"serving_default": graph})
