"""The methods of TFLite Micro's `MicroMutableOpResolver`, from tensorflow/lite/micro/micro_mutable_op_resolver.h."""

from ai_edge_litert import schema_py_generated as schema

_IRREGULAR_NAMES = {
    "BATCH_MATMUL": "BatchMatMul",
    "CIRCULAR_BUFFER": "CircularBuffer",
    "CUMSUM": "CumSum",
    "PADV2": "PadV2",
    "TFLite_Detection_PostProcess": "DetectionPostprocess",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
    "ethos-u": "EthosU",
}


def get_resolver_method(code: str) -> str | None:
    """Return the method that registers the operator `code`, or None for a custom operator of the application."""
    if code in _IRREGULAR_NAMES:
        return f"Add{_IRREGULAR_NAMES[code]}"
    return f"Add{code.title().replace('_', '')}" if code.isupper() and hasattr(schema.BuiltinOperator, code) else None
