"""The subprocess that runs LiteRT, isolated because an invalid file can abort it."""

import ctypes
import errno
import importlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

_COPIES_OF_WEIGHTS = 8  # XNNPACK repacks them, and may widen them first


class Request(NamedTuple):
    path: str
    signature: str
    calls: Sequence[Mapping[Any, Any]]  # the inputs of each call in turn; with none, the file is only loaded
    xnnpack: bool = True
    threads: int = 1
    tensors: Sequence[int] = ()  # intermediate tensors to return too, from every call, under their indices
    subgraph: int | None = None  # a nested subgraph to run instead, with inputs and results keyed by tensor index
    reuse: bool = False  # the calls change no state, so the interpreter can be shared with other such requests


# By path and settings. Loading takes time in proportion to the number of signatures.
_interpreters: dict[tuple[str, bool, int, bool], Any] = {}


def _read_tensor(interpreter: Any, subgraph: int, index: int) -> Any:
    details = interpreter._get_tensor_details(index, subgraph)
    if 0 in details["shape"]:  # the binding cannot return an empty tensor
        return np.empty(details["shape"], details["dtype"])
    return interpreter.get_tensor(index, subgraph)


def _call_by_position(interpreter: Any, arrays: Sequence[Any]) -> dict[str | int, Any]:
    """Invoke a file without signatures on `arrays`, in input order."""
    indices = [details["index"] for details in interpreter.get_input_details()]
    for index, array in zip(indices, arrays, strict=True):
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()
    for index, array in zip(indices, arrays):
        interpreter.set_tensor(index, array)
    interpreter.invoke()
    return {
        position: _read_tensor(interpreter, 0, d["index"])
        for position, d in enumerate(interpreter.get_output_details())
    }


def _call_subgraph(interpreter: Any, subgraph: int, feeds: Mapping[int, Any]) -> None:
    wrapper = interpreter._interpreter
    for index, array in feeds.items():
        wrapper.ResizeInputTensor(index, np.array(array.shape, np.int32), False, subgraph)
    wrapper.AllocateTensors(subgraph)
    for index, array in feeds.items():
        wrapper.SetTensor(index, array, subgraph)
    wrapper.Invoke(subgraph)


def _load_interpreter(request: Request) -> Any:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(
        model_path=os.fsencode(request.path),  # the binding takes text only if it is valid UTF-8
        num_threads=request.threads,
        experimental_op_resolver_type=OpResolverType.AUTO
        if request.xnnpack
        else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=bool(request.tensors),
    )
    # The binding lists every signature for each runner that it creates.
    signatures = interpreter._get_full_signature_list()
    interpreter._get_full_signature_list = lambda: signatures
    return interpreter


def _run_request(request: Request) -> list[dict[str | int, Any]]:
    key = request.path, request.xnnpack, request.threads, bool(request.tensors)
    if request.reuse and key in _interpreters:
        with suppress(RuntimeError, ValueError, MemoryError):  # only a failure on a new interpreter is reported
            return _run_calls(_interpreters[key], request)
        _interpreters.clear()
    interpreter = _load_interpreter(request)
    call_outputs = _run_calls(interpreter, request)
    if request.reuse:
        _interpreters[key] = interpreter
    return call_outputs


def _call_signature(interpreter: Any, runner: Any, feeds: Mapping[str, Any]) -> dict[str | int, Any]:
    try:
        return dict(runner(**feeds))
    except ValueError as error:
        if "Invalid tensor size" not in str(error):
            raise
    details = runner.get_output_details()
    return {
        name: _read_tensor(interpreter, runner._subgraph_index, output["index"]) for name, output in details.items()
    }


def _run_calls(interpreter: Any, request: Request) -> list[dict[str | int, Any]]:
    # The binding would read the pointer in an object scalar as the string's bytes.
    calls = [{k: x.astype("S") if x.dtype == object and not x.ndim else x for k, x in c.items()} for c in request.calls]
    if not request.signature:
        return [_call_by_position(interpreter, list(feeds.values())) for feeds in calls]
    runner, call_outputs = interpreter.get_signature_runner(request.signature), []
    subgraph = runner._subgraph_index if request.subgraph is None else request.subgraph
    for feeds in calls:
        results: dict[str | int, Any] = {}
        if request.subgraph is None:
            results = _call_signature(interpreter, runner, feeds)
        else:
            _call_subgraph(interpreter, subgraph, feeds)
        for index in request.tensors:
            try:
                results[index] = _read_tensor(interpreter, subgraph, index)
            except ValueError:  # it has no data to read, like a resource
                continue
        call_outputs.append(results)
    return call_outputs


@contextmanager
def _set_memory_limit(max_bytes: int) -> Iterator[None]:
    """Raises `MemoryError` for a failed allocation, which LiteRT reports only as a failure to prepare or invoke."""
    if sys.platform != "linux":
        yield
        return
    import resource

    inherited = resource.getrlimit(resource.RLIMIT_DATA)
    if not 0 <= inherited[0] <= max_bytes:
        resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, inherited[1]))
    locate = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_int))(("__errno_location", ctypes.CDLL(None)))
    last_error = locate().contents
    last_error.value = 0
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if last_error.value == errno.ENOMEM:
            raise MemoryError from error
        raise
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, inherited)


def _handle_request(request: Request, max_bytes: int) -> object:
    """Return the outputs of `request`, a `MemoryError`, or an error message."""
    try:
        with _set_memory_limit(max_bytes + _COPIES_OF_WEIGHTS * os.path.getsize(request.path)):
            return _run_request(request)
    except MemoryError:
        return MemoryError()
    except (RuntimeError, ValueError) as error:
        return " ".join(str(error).split()) or type(error).__name__


def serve_requests(requests: Iterator[tuple[Any, ...] | None], memory_limit: str) -> Iterator[object]:
    """Yield the response to each of `requests`. None releases the cached interpreters."""
    importlib.import_module("ai_edge_litert.interpreter")  # while the parent is still converting
    for fields in requests:
        if fields is None:
            _interpreters.clear()
        yield [] if fields is None else _handle_request(Request(*fields), int(memory_limit))
