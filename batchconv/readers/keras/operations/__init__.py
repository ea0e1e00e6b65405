"""Nodes of a model that are functions rather than layers: Keras 3's operations, and TensorFlow's in Keras 2."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from batchconv.diagnostics import DiagnosticError, MissingOp
from batchconv.ir import Node
from batchconv.readers.keras.call import Call
from batchconv.readers.keras.registry import EXPORT_HINT, flatten_structure
from batchconv.readers.keras.structure import Layer, decode_json_value

FUNCTION_LAYERS = frozenset({"TensorFlowOpLayer", "TFOpLambda", "SlicingOpLambda"})


def get_operation_importer(layer: Layer) -> Callable[..., Any]:
    """Return the importer of the operation `layer`. Imports are deferred, because they load TensorFlow's importers."""
    if layer.is_operation:
        from batchconv.readers.keras.operations.keras_ops import OPERATIONS

        name, function = layer.kind, OPERATIONS.get(layer.kind)
    elif layer.kind == "TensorFlowOpLayer":
        from batchconv.readers.keras.operations.node_defs import make_node_importer

        name, function = layer.config["node_def"]["op"], make_node_importer(layer.config)
    else:
        from batchconv.readers.keras.operations.tf_functions import FUNCTIONS

        name = layer.config["function"]
        function = FUNCTIONS.get(name) or FUNCTIONS.get(name.removeprefix("compat.v2."))
    if function is None:
        raise MissingOp(f"the operation {name!r} is not supported in a Keras file", EXPORT_HINT)
    return function


def apply_operation(c: Call, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Node]:
    function = get_operation_importer(c.layer)
    bound_keywords = {**decode_json_value(dict(c.layer.config)), **keywords} if c.layer.is_operation else dict(keywords)
    # In both libraries None means an omitted argument, except for `axis` of some Keras operations.
    bound_keywords = {
        key: value for key, value in bound_keywords.items() if key != "name" and (value is not None or key == "axis")
    }
    signature = inspect.signature(function)
    if "axis" in bound_keywords and bound_keywords["axis"] is None and "axis" not in signature.parameters:
        del bound_keywords["axis"]
    try:
        signature.bind(c.b, *arguments, **bound_keywords)
    except TypeError as error:
        raise DiagnosticError(f"the call has unsupported arguments: {error}", EXPORT_HINT) from error
    return flatten_structure(function(c.b, *arguments, **bound_keywords))
