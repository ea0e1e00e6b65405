"""The subprocess that runs TFLite Micro, Vela or the GPU accelerator, isolated because each can abort it.

Each request gets two responses: what loading the file showed, then the outputs. An error message replaces either.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

type _Calls = Sequence[Mapping[str, Any]]  # the inputs of each call, in the file's order
type _OutputTypes = Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]  # shapes and dtypes, in the file's order

_MICRO_ARENA_BYTES = 1 << 30  # untouched pages cost nothing
# The system configuration in Vela's Arm/vela.ini, by NPU family.
_VELA_SYSTEMS = {"u55": "Ethos_U55_High_End_Embedded", "u65": "Ethos_U65_Embedded", "u85": "Ethos_U85_SYS_Flash_High"}


def _run_micro(path: str, calls: _Calls, output_types: _OutputTypes) -> Iterator[object]:
    from tflite_micro.python.tflite_micro import runtime

    interpreter = runtime.Interpreter.from_file(path, arena_size=_MICRO_ARENA_BYTES)
    interpreter.print_allocations()  # the arena size is available only from the log
    yield {}
    call_outputs = []
    for feeds in calls:
        for position, array in enumerate(feeds.values()):
            interpreter.set_input(np.array(array, order="C"), position)
        interpreter.invoke()
        call_outputs.append({name: interpreter.get_output(position) for position, name in enumerate(output_types)})
    yield call_outputs


def _run_gpu(path: str, calls: _Calls, output_types: _OutputTypes) -> Iterator[object]:
    from ai_edge_litert.compiled_model import CompiledModel, GpuOptions, HardwareAccelerator, Options

    options = Options(HardwareAccelerator.GPU | HardwareAccelerator.CPU, gpu_options=GpuOptions(enforce_f32=True))
    model = CompiledModel.from_file(path, options=options)
    metrics = model.get_delegation_metrics()
    entries = [entry for entry in metrics["accelerators"] if entry["hardware_type"] & HardwareAccelerator.GPU]
    yield {
        "cpu_operator_count": metrics["total_node_count"] - sum(entry["delegated_node_count"] for entry in entries),
        "partition_count": sum(entry["partition_count"] for entry in entries),
    }
    call_outputs = []
    signature = model.get_signature_by_index(0)
    for feeds in calls:
        inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
        for name, buffer in zip(signature["inputs"], inputs, strict=True):
            buffer.write(np.array(feeds[name], order="C"))
        model.run_by_index(0, inputs, outputs)
        buffers = dict(zip(signature["outputs"], outputs, strict=True))
        call_outputs.append(
            {name: buffers[name].read(int(np.prod(shape)), dtype) for name, (shape, dtype) in output_types.items()}
        )
    yield call_outputs


def _list_operators(path: Path) -> list[tuple[str, str]]:
    """Return the code and the first output's name of each operator in the file at `path`."""
    from ai_edge_litert import schema_py_generated as schema

    model = schema.Model.GetRootAs(path.read_bytes())
    builtin_names = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
    operators = []
    for subgraph in map(model.Subgraphs, range(model.SubgraphsLength())):
        for operator in map(subgraph.Operators, range(subgraph.OperatorsLength())):
            code = model.OperatorCodes(operator.OpcodeIndex())
            name = builtin_names[max(code.BuiltinCode(), code.DeprecatedBuiltinCode())]
            output_name = subgraph.Tensors(operator.Outputs(0)).Name() if operator.OutputsLength() else b""
            operators.append((code.CustomCode().decode() if name == "CUSTOM" else name, (output_name or b"").decode()))
    return operators


def _run_vela(path: str, npu: str, directory: str) -> Iterator[object]:
    from ethosu.vela import vela

    source = Path(directory, "model.tflite")  # Vela selects its reader by the suffix
    source.write_bytes(Path(path).read_bytes())
    system = _VELA_SYSTEMS[npu.split("-")[1]]
    configuration = [f"--accelerator-config={npu}", "--config=Arm/vela.ini", f"--system-config={system}"]
    if status := vela.main([str(source), *configuration, "--memory-mode=Shared_Sram", f"--output-dir={directory}"]):
        raise RuntimeError(f"Vela exited with status {status}")
    operators = _list_operators(Path(directory, "model_vela.tflite"))
    cpu_operators = [operator for operator in operators if operator[0] != "ethos-u"]
    yield {
        "cpu_operator_count": len(cpu_operators),
        "partition_count": len(operators) - len(cpu_operators),
        "cpu_operators": cpu_operators,
    }
    yield []  # Vela runs nothing


def serve_requests(requests: Iterator[tuple[Any, ...]], scratch_directory: str) -> Iterator[object]:
    for target, path, calls, output_types, npu in requests:
        try:
            if target == "ethos-u":
                yield from _run_vela(path, npu, scratch_directory)
            else:
                yield from (_run_gpu if target == "gpu" else _run_micro)(path, calls, output_types)
        except MemoryError:
            yield MemoryError()
        except Exception as error:  # the runtimes have no common exception type
            yield " ".join(str(error).split()) or type(error).__name__
