import dataclasses
import shutil

import numpy as np
import pytest

from batchconv.batch.discovery import ModelFinder
from batchconv.batch.errors import RunError
from batchconv.batch.planner import plan_jobs
from batchconv.batch.records import ExecutionPolicy
from batchconv.batch.storage import Catalog
from batchconv.options import Options
from tests.batch.support import ROOT, apply_dense, assert_computes, build_graph, make_environment, write_files
from tests.oracle import floats

FILES = ["a.pb", "nets/b.pb", "nets/c.h5", "nets/old/d.pb", "nets/s/saved_model.pb"]


def plan_manifest(zoo, text, overrides=None):
    write_files(zoo, dict.fromkeys(FILES, "x") | {"zoo.yaml": text})
    return {job.name: job for job in plan_jobs(str(zoo / "zoo.yaml"), overrides or {}, ModelFinder(Catalog()))}


@pytest.mark.parametrize(
    ("models", "names"),
    [
        ("[a.pb, nets/s]", ["a", "s"]),
        ("[nets]", ["b", "c", "old/d", "s"]),
        ("['nets/*.pb']", ["b"]),
        ("['**/*.pb']", ["a", "nets/b", "nets/old/d", "nets/s"]),
        ("['nets/o*']", ["old/d"]),
        ("[{source: nets, name: n, exclude: [old, '*.h5']}]", ["n/b", "n/s"]),
        ("[nets, {source: nets/old/d.pb, verify: no}]", ["b", "c", "s", "old/d"]),
        ("[{source: a.pb, variants: {plain: , small: {quantize: float16}}}]", ["a.plain", "a.small"]),
        ("[{source: a.pb, name: 007}, {source: a.pb, name: no}]", ["007", "no"]),
    ],
)
def test_sources_and_names(zoo, models, names):
    assert list(plan_manifest(zoo, f"version: 1\nmodels: {models}")) == names


def test_settings_are_typed_and_layered(zoo):
    text = """
    version: 1
    defaults: {target_runtime: 2.10, timeout: 5, retries: 3, quantize: float16}
    models:
      - a.pb
      - &b
        source: nets/b.pb
        inputs: x, z
        input_shapes: {x: [1, -1, null]}
        retries: 0
        expect_failure: Frobnicate
        variants:
          float: {quantize: null, verify: off}
          int8: {quantize: int8, calibration: data/x.npz, expect_failure: true}
      - {<<: *b, source: nets/c.h5, variants: {}}
    """
    jobs = plan_manifest(zoo, text, {"retries": 2})
    assert (jobs["a"].options, jobs["a"].policy) == (
        {"target_runtime": "2.10", "quantize": "float16"},
        ExecutionPolicy(5, 2),
    )
    common = {"target_runtime": "2.10", "inputs": ["x", "z"], "input_shapes": {"x": [1, -1, None]}}
    assert jobs["b.float"].options == common | {"verify": False}
    assert jobs["b.int8"].options == common | {"quantize": "int8", "calibration": str(zoo / "data/x.npz")}
    assert (jobs["c"].policy, jobs["b.int8"].policy) == (
        ExecutionPolicy(5, 0, "Frobnicate"),
        ExecutionPolicy(5, 0, True),
    )


def test_constants_are_typed_unless_quoted(zoo):
    constants = "{training: False, rate: 0.5, sizes: [[1, 2]], word: cat, digits: '12'}"
    (job,) = plan_manifest(zoo, f"version: 1\nmodels: [{{source: a.pb, constants: {constants}}}]").values()
    assert job.options == {
        "constants": {"training": False, "rate": 0.5, "sizes": [[1, 2]], "word": "cat", "digits": "12"}
    }


def test_every_option_is_a_key(zoo):
    defaults = "".join(
        f"  {field.name}: {'null' if field.default is None else field.default}\n"
        for field in dataclasses.fields(Options)
    )
    assert plan_manifest(zoo, f"version: 1\nmodels: [a.pb]\ndefaults:\n{defaults}")["a"].options == {}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows(zoo, encoding):
    assert list(plan_manifest(zoo, "version: 1\r\nmodels:\r\n- {source: a.pb, name: é}\r\n".encode(encoding))) == ["é"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version: 1\nmodels:\n- source: a.pb\n  quantise: int8", r"line 4: models\[0\].quantise.*mean 'quantize'"),
        ("version: 1\nmodels:\n- sorce: a.pb", "Did you mean 'source'"),
        ("version: 1\ndefault: {}\nmodels: [a.pb]", "Did you mean 'defaults'"),
        ("version: 1\nmodels: [{source: a.pb, variants: {v: {timout: 1}}}]", "Did you mean 'timeout'"),
        ("version: 1\nmodels: [{source: a.pb, quantize: int9}]", "'int9' is not a valid choice"),
        ("version: 1\nmodels: [{source: a.pb, timeout: 0}]", "greater than 0"),
        ("version: 1\nmodels: [{source: a.pb, verify: maybe}]", "boolean"),
        ("version: 1\nmodels: [{source: a.pb, input_shapes: {x: [1, b]}}]", r"x\[1\].*integer"),
        ("version: 1\nmodels: [a.pb]\nmodels: [nets]", "line 3: the key 'models' is duplicated"),
        ("version: 1\nmodels: [a.pb, {source: nets/b.pb, name: a}]", "two models are named 'a'"),
        ("version: 1\nmodels: ['*.keras']", "no model matches"),
        ("version: 1\nmodels:\n- *.pb", "in quotes"),
        ("version: 1\nmodels:\n\t- a.pb", r"line 3: .*'\\t- a.pb'"),
        ("version:\xa01\nmodels: [a.pb]", "Line 1 has a non-breaking space"),
        ("version: 1\nmodels: []", "no models"),
        ("version: 1\nmodels: !!python/object/apply:os.getcwd []", "constructor"),
        ("version: 2\nnew: thing", "has version '2'"),
        ("models: [a.pb]", "Add `version: 1`"),
        ("- a.pb", "not a manifest"),
        ("", "not a manifest"),
        (b"version: 1 # caf\xe9", "UTF-8"),
    ],
)
def test_manifest_errors_name_their_cause(zoo, text, message):
    with pytest.raises(RunError, match=message):
        plan_manifest(zoo, text)


def test_a_name_cannot_escape_the_output_directory(zoo):
    names = ["../up", "/etc/a", "a/../../b", "..", ".batchconv/lock", "C:\\\\a", "a//b", "_./up"]
    models = ", ".join(f'{{source: a.pb, name: "{name}"}}' for name in names)
    outputs = {job.output for job in plan_manifest(zoo, f"version: 1\nmodels: [{models}]").values()}
    assert len(outputs) == len(names)
    assert all(part and not part.startswith(".") and "\\" not in part for o in outputs for part in o.split("/"))


def test_names_are_printed_in_any_locale(start, zoo, output_directory):
    plan_manifest(zoo, "version: 1\nmodels: [{source: a.pb, name: é}]")
    result = start(
        zoo / "zoo.yaml", output_directory, "--dry-run", env=make_environment(PYTHONIOENCODING="ascii")
    ).wait_for_result()
    assert (result.status, "\\xe9.tflite" in result.text) == (0, True)


def test_variants_recordings_and_expected_failures(run, zoo, output_directory):
    x = floats(1, 8)
    manifest = """
    version: 1
    models:
      - source: a.pb
        variants:
          right: {recorded: right.npz}
          wrong: {recorded: wrong.npz, expect_failure: recorded}
          half: {quantize: float16}
      - {source: odd.pb, expect_failure: %s}
    """
    write_files(
        zoo, {"a.pb": build_graph(), "odd.pb": build_graph(op="Frobnicate"), "zoo.yaml": manifest % "Frobnicate"}
    )
    np.savez(zoo / "right.npz", x=x, y=apply_dense(x))
    np.savez(zoo / "wrong.npz", x=x, y=apply_dense(x) + 1)
    result = run(zoo / "zoo.yaml", output_directory, verify=True)
    assert result.status == 0
    assert result.statuses == {"a.right": "converted", "a.wrong": "failed", "a.half": "converted", "odd": "failed"}
    assert result.models["a.right"]["verification"]["reference"] == "recorded outputs"
    assert_computes(output_directory / "a.half.tflite", tolerance=1e-2)

    shutil.copy(zoo / "right.npz", zoo / "wrong.npz")
    write_files(zoo, {"zoo.yaml": manifest % "another reason"})
    result = run(zoo / "zoo.yaml", output_directory, verify=True)
    assert result.status == 1
    assert result.statuses == {"a.right": "cached", "a.wrong": "converted", "a.half": "cached", "odd": "failed"}
    assert "Expected to fail, but converted: a.wrong" in result.text


def test_the_nightly_example_plans(zoo):
    files = ["exports/a.pb", "exports/x/scratch/b.pb", "exports/detector/frozen.pb", "exports/tokenizer/saved_model.pb"]
    write_files(zoo, dict.fromkeys([*files, "keras/k.h5"], "x"))
    jobs = plan_manifest(zoo, (ROOT / "jobs/nightly.yaml").read_text())
    assert list(jobs) == ["a", "detector.float", "detector.int8", "legacy/k", "tokenizer"]


def test_the_output_directory_is_not_a_source(zoo):
    write_files(zoo, {"a.pb": "x", "all.yaml": "version: 1\nmodels: [.]", "some.yaml": "version: 1\nmodels: ['*.pb']"})
    finder = ModelFinder(Catalog(), [str(zoo)])
    assert [job.name for job in plan_jobs(str(zoo / "some.yaml"), {}, finder)] == ["a"]
    with pytest.raises(RunError, match="is the output directory"):
        plan_jobs(str(zoo / "all.yaml"), {}, finder)


@pytest.mark.parametrize(
    ("models", "names"),
    [("['*.pb']", ["B", "a"]), ("['*.PB']", ["B", "a"]), ("[{source: ., exclude: ['*.pb', nets]}, nets/s]", ["s"])],
)
def test_a_pattern_matches_a_suffix_in_any_case(zoo, models, names):
    assert list(plan_manifest(write_files(zoo, {"B.PB": "x"}), f"version: 1\nmodels: {models}")) == names
