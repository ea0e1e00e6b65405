"""The importer registry.

An importer is a function that emits IR ops, and its signature is the TensorFlow op's schema.
"""

import importlib
import inspect
import pkgutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from batchconv.builder import Builder
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node, Op
from batchconv.readers.tensorflow import messages_pb2 as pb
from batchconv.readers.tensorflow.body import SourceNode
from batchconv.readers.tensorflow.tensors import decode_dims, decode_dtype


class Importer(NamedTuple):
    function: Callable[..., Any]
    operands: range  # the valid operand counts
    attributes: tuple[str, ...]
    required: frozenset[str]
    outputs: tuple[str, ...]
    any_rank: bool
    handles: Mapping[int, Any]


# The first parameter is the `Walker`, whose module imports this one.
type Handler = Callable[[Any, SourceNode, list[Any]], Any]


class _Table[V](Mapping[str, V]):
    """Maps op names to registered entries. A lookup imports importer modules until the op is found."""

    def __init__(self) -> None:
        self.loaded: dict[str, V] = {}

    def __getitem__(self, op: str) -> V:
        _load_importer_modules(op)
        return self.loaded[op]

    def get(self, op: str, default: Any = None) -> Any:
        _load_importer_modules(op)
        return self.loaded.get(op, default)

    def __iter__(self) -> Iterator[str]:
        _load_importer_modules(None)
        return iter(self.loaded)

    def __len__(self) -> int:
        return sum(1 for _ in self)


IMPORTERS = _Table[Importer]()
HANDLERS = _Table[Handler]()
OUTPUT_NAMES = _Table[tuple[str, ...]]()  # for every op; empty if it has a single output
OUTPUT_NAMES.loaded["Const"] = ()  # constants are decoded in bulk, without an importer

_LOAD_LOCK = threading.RLock()  # an importer is registered before its module has finished loading

_IMPORTER_PACKAGE = f"{__package__}.importers"
# Most models need only these modules, so they are searched before all others.
_PRIORITY_MODULES = (
    "passthrough arithmetic control variables layers shapes convolutions reductions pools slicing indexing"
)


def _list_importer_modules() -> Iterator[str]:
    yield from (f"{_IMPORTER_PACKAGE}.{name}" for name in _PRIORITY_MODULES.split())
    search_path = importlib.import_module(_IMPORTER_PACKAGE).__path__
    yield from (f"{_IMPORTER_PACKAGE}.{module.name}" for module in pkgutil.iter_modules(search_path))


@lru_cache(maxsize=4096)
def _load_importer_modules(op: str | None) -> None:
    with _LOAD_LOCK:
        for module in _list_importer_modules():
            importlib.import_module(module)
            if op in OUTPUT_NAMES.loaded:
                return


def _register[V](table: _Table[V], ops: Sequence[str], entry: V, outputs: Sequence[str]) -> None:
    for op in ops:
        assert op not in OUTPUT_NAMES.loaded, op
        table.loaded[op], OUTPUT_NAMES.loaded[op] = entry, tuple(outputs)


def importer[F: Callable[..., Any]](
    *ops: str, outputs: Sequence[str] = (), any_rank: bool = False, handles: Mapping[int, Any] | None = None
) -> Callable[[F], F]:
    """Register `function(builder, *operands, **attributes)`, whose keyword defaults must be TensorFlow's.

    It returns a value, or a list of them. An op with several named `outputs` lists one entry for each, or for the
    first few, and an entry may itself be a list. `any_rank` admits operands of unknown rank, and `handles` gives
    the class of each non-tensor operand, by position. A variable is passed as its value, and attributes as Python
    values: str, dtype, or for a shape a tuple with -1 for unknown dimensions (None for an unknown rank).
    """

    def register(function: F) -> F:
        code = function.__code__
        positional = code.co_argcount - 1
        max_operands = 1 << 30 if code.co_flags & inspect.CO_VARARGS else positional
        attributes = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
        required = frozenset(attributes) - set(function.__kwdefaults__ or ())
        operands = range(positional - len(function.__defaults__ or ()), max_operands + 1)
        entry = Importer(function, operands, attributes, required, tuple(outputs), any_rank, handles or {})
        _register(IMPORTERS, ops, entry, outputs)
        return function

    return register


def handler(*ops: str, outputs: Sequence[str] = ()) -> Callable[[Handler], Handler]:
    """Register `function(graph_importer, statement, operands)`, for an op that calls functions or accesses state.

    Operands are passed unprocessed: variables are not read, and `Failed` values are included.
    """

    def register(function: Handler) -> Handler:
        _register(HANDLERS, ops, function, outputs)
        return function

    return register


def is_known(op: str) -> bool:
    return op in OUTPUT_NAMES


def register_one_to_one(operands: int, table: dict[str, Op]) -> None:
    """Register TensorFlow ops that map to one IR op each, with the same operands and no relevant attributes."""
    for name, op in table.items():

        def emit(b: Builder, *inputs: Node, op: Op = op) -> Node:
            return b.emit(op, *inputs)

        entry = Importer(emit, range(operands, operands + 1), (), frozenset(), (), op.elementwise, {})
        _register(IMPORTERS, [name], entry, ())


def _decode_text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


_DECODERS: dict[str, Callable[[Any], Any]] = {"s": _decode_text, "type": decode_dtype, "shape": decode_dims}


def decode_attribute(attribute: pb.AttrValue) -> Any:
    kind = attribute.WhichOneof("value")
    if kind is None or kind == "placeholder":
        raise DiagnosticError("an attribute of the node has no value")
    if kind != "list":
        value = getattr(attribute, kind)
        return _DECODERS[kind](value) if kind in _DECODERS else value
    for field, values in attribute.list.ListFields():
        return tuple(map(_DECODERS[field.name], values) if field.name in _DECODERS else values[:])
    return ()


def get_attribute(node: pb.NodeDef, name: str, default: Any = None) -> Any:
    """Return the decoded attribute `name` of `node`. The attribute is required if `default` is None."""
    if name in node.attr:
        return decode_attribute(node.attr[name])
    if default is None:
        raise DiagnosticError(f"the required attribute {name!r} is missing")
    return default


def decode_importer_attributes(importer: Importer, node: pb.NodeDef) -> dict[str, Any]:
    stored = node.attr
    attributes = {name: decode_attribute(stored[name]) for name in importer.attributes if name in stored}
    defaults = importer.function.__kwdefaults__ or {}
    for name, value in attributes.items():
        if (kind := type(defaults.get(name))) in (bool, str, tuple) and type(value) is not kind:
            raise DiagnosticError(f"attribute {name!r} must be a {kind.__name__}; got {value!r:.40}")
    if importer.required and (missing := importer.required - attributes.keys()):
        raise DiagnosticError(f"the required attribute {min(missing)!r} is missing")
    return attributes
