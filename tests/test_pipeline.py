"""The order of passes, their extension by a target, and the signature of `convert`."""

import inspect
import re
from dataclasses import fields
from pathlib import Path

import pytest

import batchconv
from batchconv import pipeline
from batchconv.diagnostics import Origin, Problem
from batchconv.options import Options
from batchconv.passes.pass_manager import ModelPass, PassInsertion, insert_passes, run_passes

ROOT = Path(__file__).parents[1]
MODEL = ROOT / "examples" / "zoo" / "image_classifier.pb"


def test_enabled_passes_run_in_order_and_dump_their_results():
    passes = [
        ModelPass(lambda model, state: f"{model}a", dump_name="first"),
        ModelPass(lambda model, state: f"{model}b", lambda model, state: False, "disabled"),
        ModelPass(lambda model, state: model + state, lambda model, state: model.endswith("a")),
    ]
    dumps = {}
    assert run_passes(passes, "", "c", dumps.__setitem__) == "ac"
    assert dumps == {"first": "a"}


def test_a_target_inserts_passes(tmp_path, monkeypatch):
    def reject_fused_model(model, state):
        assert not hasattr(state, "optimized")
        assert sum(1 for _ in model.walk()) < sum(1 for _ in state.original.walk())
        raise batchconv.ConversionError([Problem(Origin("conv", "node"), "rejected by the inserted pass")])

    insertion = PassInsertion(ModelPass(reject_fused_model), before=pipeline.legalize_ops)
    monkeypatch.setitem(pipeline.TARGET_PASSES, "cpu", [insertion])
    with pytest.raises(batchconv.ConversionError, match="rejected by the inserted pass"):
        batchconv.convert(MODEL, tmp_path / "m.tflite", verify=False)


def test_an_insertion_before_an_unknown_pass_fails():
    with pytest.raises(ValueError):
        insert_passes(pipeline.PIPELINE, [PassInsertion(pipeline.PIPELINE[0], before=lambda model, state: model)])


def test_the_manual_lists_the_passes_in_order():
    section = (ROOT / "docs" / "passes.md").read_text().split("## The pipeline")[1].split("\n## ")[0]
    expected = [each.run.__name__ for each in pipeline.PIPELINE]
    assert re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE) == expected


def test_convert_has_a_typed_keyword_for_every_option():
    _, _, *parameters = inspect.signature(batchconv.convert).parameters.values()
    actual = {parameter.name: (parameter.annotation, parameter.default) for parameter in parameters}
    assert actual == {field.name: (field.type, field.default) for field in fields(Options)}


def test_convert_documents_every_parameter():
    section = inspect.getdoc(batchconv.convert).split("Args:")[1].split("Returns:")[0]
    assert re.findall(r"^    (\w+):", section, re.MULTILINE) == list(inspect.signature(batchconv.convert).parameters)
