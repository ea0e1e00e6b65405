"""Fault injection between the writer and the verifier."""

from ai_edge_litert import schema_py_generated as schema

from batchconv.conversion import verification
from tests.readers.tflite.model_builder import TFLiteModelBuilder


def inject_fault(monkeypatch, mutate_model):
    """Apply `mutate_model` to the object form of each written file, before that file is verified."""
    verify_tflite = verification.verify_tflite

    def verify_modified_file(stages, path, written):
        model_builder = TFLiteModelBuilder()
        model_builder.model = schema.ModelT.InitFromPackedBuf(bytearray(path.read_bytes()))
        mutate_model(model_builder.model)
        model_builder.save(path)
        return verify_tflite(stages, path, written)

    monkeypatch.setattr(verification, "verify_tflite", verify_modified_file)


def replace_operator(old_name, new_name):
    """Return a fault that replaces one builtin operator with another throughout a model."""

    def mutate_model(model):
        (code,) = (x for x in model.operatorCodes if x.builtinCode == getattr(schema.BuiltinOperator, old_name))
        code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, new_name)

    return mutate_model
