"""`TFLiteConverter`, a thin layer over `convert`."""

import os
import sys
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from batchconv import readers
from batchconv.api import convert_with_options
from batchconv.builder import Context
from batchconv.diagnostics import ConversionError
from batchconv.file_errors import report_file_errors
from batchconv.ir import Model
from batchconv.lite.settings import Settings, create_option_error
from batchconv.lite.translation import get_operator_options, translate_settings
from batchconv.ops.quantization import FakeQuant
from batchconv.options import Options
from batchconv.result import Endpoint, Result, Signature

Location = str | os.PathLike[str]
Names = Sequence[str] | None
Shapes = Mapping[str, Sequence[int | None] | None] | None


@dataclass
class TFLiteConverter(Settings):
    """A replacement for `tf.lite.TFLiteConverter`.

    Create one with a `from_` method. Those that take in-memory objects serialize them with the caller's TensorFlow.
    """

    _source: Path
    _selection: dict[str, Any] = field(default_factory=dict)  # the options that select what to read
    _temporary_directory: object = None  # keeps a temporary source alive

    @classmethod
    def from_file(
        cls,
        path: Location,
        input_arrays: Names = None,
        output_arrays: Names = None,
        input_shapes: Shapes = None,
        **more: Any,
    ) -> Self:
        """Create a converter for a model in any supported format. TensorFlow has no such method.

        Args:
            path: The path of a model file or directory.
            input_arrays: The tensors that become the model's inputs.
            output_arrays: The tensors that become the model's outputs.
            input_shapes: The dimensions of inputs by name.
            **more: Further keywords of `batchconv.convert`.
        """
        shapes = {name: list(shape) for name, shape in (input_shapes or {}).items() if shape is not None}
        selection = {"inputs": input_arrays, "outputs": output_arrays, "input_shapes": shapes, **more}
        return cls(Path(path), {name: value for name, value in selection.items() if value})

    @classmethod
    def from_frozen_graph(
        cls, graph_def_file: Location, input_arrays: Names, output_arrays: Names, input_shapes: Shapes = None
    ) -> Self:
        return cls.from_file(graph_def_file, input_arrays, output_arrays, input_shapes)

    @classmethod
    def from_saved_model(
        cls,
        saved_model_dir: Location,
        signature_keys: Names = None,
        tags: Iterable[str] | None = None,
        *,
        input_arrays: Names = None,
        input_shapes: Shapes = None,
        output_arrays: Names = None,
        tag_set: Iterable[str] | None = None,
        signature_key: str | None = None,
    ) -> Self:
        """Create a converter for a SavedModel.

        Positional parameters are TensorFlow 2's; TensorFlow 1's are keywords.
        """
        signatures = [signature_key] if signature_key else signature_keys
        sorted_tags = sorted(tags or tag_set or ())
        return cls.from_file(
            saved_model_dir, input_arrays, output_arrays, input_shapes, signatures=signatures, tags=sorted_tags
        )

    @classmethod
    def from_keras_model_file(
        cls,
        model_file: Location,
        input_arrays: Names = None,
        input_shapes: Shapes = None,
        output_arrays: Names = None,
        custom_objects: Any = None,
    ) -> Self:
        if custom_objects:
            hint = "Load the model with Keras, and pass it to `from_keras_model`."
            raise create_option_error("custom_objects", "batchconv does not execute code from a model", hint)
        return cls.from_file(model_file, input_arrays, output_arrays, input_shapes)

    @classmethod
    def from_keras_model(cls, model: Any) -> Self:
        """Create a converter for an in-memory Keras `model`. One with custom code is exported as a SavedModel."""
        directory = tempfile.TemporaryDirectory(prefix="batchconv-")
        converter = cls(Path(directory.name, "model.keras"), _temporary_directory=directory)
        try:
            model.save(str(converter._source))
            converter._read_model()
        except (ConversionError, NotImplementedError, TypeError, ValueError):
            converter._source = Path(directory.name, "exported")
            model.export(str(converter._source))
            converter._selection = {"signatures": ["serving_default"]}
            converter._restore_order([x.name for x in getattr(model, "inputs", None) or ()])
        return converter

    @classmethod
    def from_concrete_functions(cls, funcs: Sequence[Any], trackable_obj: Any = None) -> Self:
        tf, directory = sys.modules["tensorflow"], tempfile.TemporaryDirectory(prefix="batchconv-")
        root = tf.Module()
        root.held = [trackable_obj, *(variable for function in funcs for variable in function.variables)]
        keys = ["serving_default"] if len(funcs) == 1 else [function.graph.name for function in funcs]
        if len(set(keys)) < len(keys):
            raise create_option_error("funcs", f"function names must be unique; got {keys}")
        tf.saved_model.save(root, directory.name, dict(zip(keys, funcs)))
        converter = cls(Path(directory.name), _temporary_directory=directory)
        if len(funcs) == 1:
            explicit_inputs = funcs[0].inputs[: len(funcs[0].inputs) - len(funcs[0].captured_inputs)]
            converter._restore_order([x.op.name for x in explicit_inputs])
        return converter

    @classmethod
    def from_session(cls, sess: Any, input_tensors: Sequence[Any], output_tensors: Sequence[Any]) -> Self:
        directory = tempfile.TemporaryDirectory(prefix="batchconv-")
        freeze = sys.modules["tensorflow"].compat.v1.graph_util.convert_variables_to_constants
        graph = freeze(sess, sess.graph_def, [x.op.name for x in (*output_tensors, *input_tensors)])
        (path := Path(directory.name, "frozen.pb")).write_bytes(graph.SerializeToString())
        inputs, outputs = ([x.name.removesuffix(":0") for x in side] for side in (input_tensors, output_tensors))
        return cls(path, {"inputs": inputs, "outputs": outputs}, directory)

    def get_input_arrays(self) -> list[str]:
        return list(self._selection.get("inputs") or (endpoint.name for endpoint in self.source_inputs()))

    def source_inputs(self) -> list[Endpoint]:
        return Signature.from_graph(next(iter(self._read_model().signatures.values()))).inputs

    def convert(self) -> bytes:
        """Return the converted model's bytes, and issue each conversion warning through `warnings`.

        Raises:
            ConversionError: A setting is invalid, or the conversion or its verification failed.
        """
        with tempfile.TemporaryDirectory(prefix="batchconv-") as directory:
            try:
                result = self.convert_to(Path(directory, "model"))
            except ConversionError as error:
                if "accuracy_guard=False" in str(error):
                    error.add_note('In TFLiteConverter, set for example batchconv_options = {"accuracy_guard": False}.')
                raise
            for warning in result.warnings:
                warnings.warn(warning, stacklevel=2)
            return Path(result.output).read_bytes()

    def convert_to(self, output: Location) -> Result:
        """Write the converted model to `output` without holding it in memory. TensorFlow has no such method.

        Returns:
            The same `Result` as `batchconv.convert`.

        Raises:
            ConversionError: A setting is invalid, or the conversion or its verification failed.
        """
        setting_warnings: list[str] = []
        options = translate_settings(
            self,
            lambda: any(node.op.name == FakeQuant.name for node in self._read_model().walk()),
            setting_warnings.append,
        )
        result = convert_with_options(
            self._source, Path(output), Options.from_keywords(**options | self._selection | self.batchconv_options)
        )
        return replace(result, warnings=[*setting_warnings, *result.warnings])

    def _restore_order(self, inputs: list[str]) -> None:
        """Restore the positional order of inputs and outputs. A signature sorts `output_10` before `output_2`."""
        (graph,) = self._read_model().signatures.values()
        outputs = [f"output_{index}" for index in range(len(graph.outputs))]
        for side, names, saved in (("inputs", inputs, graph.inputs), ("outputs", outputs, graph.outputs)):
            if sorted(names) == sorted(saved):
                self._selection[side] = names

    def _read_model(self) -> Model:
        options = Options.from_keywords(**get_operator_options(self) | self._selection | self.batchconv_options)
        with report_file_errors(self._source), np.errstate(all="ignore"):
            return readers.read(readers.identify(self._source), options, Context(options))
