import errno
import itertools
import os

import pytest

from batchconv import readers
from batchconv.batch.discovery import ModelFinder, list_model_files
from batchconv.batch.planner import plan_jobs
from batchconv.batch.storage import Catalog
from tests.batch.support import assert_computes, build_graph, read_outputs, save_model, write_files


def plan_outputs(zoo, *excluded):
    return {job.name: job.output for job in plan_jobs(str(zoo), {}, ModelFinder(Catalog(), list(map(str, excluded))))}


def test_a_failed_model_does_not_stop_the_run(run, zoo):
    save_model(zoo / "deep/saved", seed=2)
    write_files(
        zoo,
        {
            "a.pb": build_graph(1),
            "odd.pb": build_graph(op="Frobnicate"),
            "torn.pb": build_graph()[:90],
            "notes.txt": "hello",
        },
    )
    output_directory = zoo / "out"
    result = run(zoo, output_directory, verify=True)
    assert result.status == 1
    assert result.statuses == {"a": "converted", "deep/saved": "converted", "odd": "failed", "torn": "failed"}
    assert (result.report["version"], result.report["executor"], result.report["complete"]) == (1, "local", True)
    assert_computes(output_directory / result.models["a"]["output"], 1)
    assert_computes(output_directory / result.models["deep/saved"]["output"], 2)
    assert result.models["a"]["verification"]["status"] == "verified"
    assert result.models["odd"]["missing_ops"] == ["Frobnicate"]
    assert result.models["odd"]["output"] is None
    assert sum(result.report["work"]["buffer_checks"].values()) >= 2
    assert sum(result.report["nodes"].values()) == 4
    assert "Frobnicate" in result.text
    assert "\x1b" not in result.text and "Traceback" not in result.text
    assert set(read_outputs(output_directory)) == {"a.tflite", "deep/saved.tflite"}
    assert (
        run(zoo, output_directory, verify=True).models.keys() == result.models.keys()
    )  # outputs are not discovered as models


def test_models_are_distinguished_from_other_files(zoo):
    models = ["a.pb", "b/c.h5", "d.keras", "e.tflite", "F.PB", "run/model.ckpt-5.meta", "s/saved_model.pb", "s/x.pb"]
    others = ["run/model.ckpt-5.index", "run/checkpoint", "s/fingerprint.pb", "s/keras_metadata.pb", "s/assets/v.pb"]
    others += ["m.weights.h5", "icon.png.meta", ".git/a.pb", "._a.pb", "old/.batchconv/lock", "old/a.tflite", "o/a.pb"]
    texts = {"g.pbtxt": "# a graph\nnode {\n}", "labels.pbtxt": "item {\n id: 1\n}"}
    texts |= {"bom.pbtxt": "\ufeffnode {\r\n name: 'x' }", "wide_labels.pbtxt": "item {}".encode("utf-16")}
    write_files(zoo, dict.fromkeys(models + others, "x") | texts)
    (zoo / "b/loop").symlink_to(zoo)
    (zoo / "linked").symlink_to(zoo / "b")
    names = {"a", "b/c", "d", "e", "F", "g", "bom", "run/model.ckpt-5", "s", "s/x"}
    assert set(plan_outputs(zoo, zoo / "o")) == names


@pytest.mark.parametrize("source", ["s", "s/saved_model.pb", "m.meta", "m.index", "m", "a.pb"])
def test_a_model_has_the_files_that_its_reader_names(zoo, source):
    names = ["s/saved_model.pb", "s/variables/variables.index", "s/assets/deep/words.txt", "s/README", "a.pb"]
    write_files(zoo, dict.fromkeys([*names, "m.meta", "m.index", "m.data-00000-of-00001", "m2.index"], "x"))
    assert set(list_model_files(Catalog(), str(zoo / source))) == set(
        map(str, readers.identify(zoo / source).list_files())
    )


def test_no_two_models_share_an_output(zoo):
    names = ["m.pb", "m.h5", "m/saved_model.pb", "M.keras", "k.pb", "K.h5", "k.tflite/a.pb", "report.json/a.pb"]
    write_files(zoo, dict.fromkeys([*names, "a:b.pb", "a_b.pb", "line\nbreak.pb", "x" * 250 + ".pb"], "x"))
    outputs = plan_outputs(zoo)
    assert (outputs["m.pb"], outputs["m.h5"], outputs["a_b"]) == ("m.pb.tflite", "m.h5.tflite", "a_b.tflite")
    files = {output.lower() for output in outputs.values()}
    assert len(files) == 12
    assert not {os.path.dirname(file) for file in files} & {*files, "report.json"}
    assert all(file.isprintable() and len(file) < 230 for file in files)


def test_invalid_files_fail_individually(run, zoo, output_directory, monkeypatch):
    def scan_directory(directory, scandir=os.scandir):  # file permissions do not apply to root
        if str(directory).endswith("lost+found"):
            raise PermissionError(errno.EACCES, "Permission denied", directory)
        return scandir(directory)

    monkeypatch.setattr(os, "scandir", scan_directory)
    write_files(zoo, {"lost+found/a": "", "torn.h5": b"\x89HDF\r\n\x1a\n" + bytes(99)})
    (zoo / "loop.pbtxt").symlink_to("loop.pbtxt")
    write_files(output_directory, {".download.partial": "foreign"})
    write_files(
        zoo, {"good.pb": build_graph(), "empty.pb": "", "lfs.pb": "version https://git-lfs.github.com/spec/v1\n"}
    )
    os.mkfifo(zoo / "pipe.pb")
    (zoo / "dangling.pb").symlink_to("nowhere")
    result = run(zoo, output_directory)
    problems = {name: " ".join(model["problems"]) for name, model in result.models.items()}
    assert result.statuses["good"] == "converted"
    for name, cause in {"empty": "empty", "lfs": "Git LFS", "pipe": "regular file", "dangling": "not exist"}.items():
        assert cause in problems[name]
    assert [result.models[name]["failure"] for name in ("lost+found", "loop", "torn")] == [
        "storage",
        "storage",
        "refused",
    ]
    assert (output_directory / ".download.partial").exists()


def test_filters_and_a_dry_run(run, zoo, output_directory):
    write_files(zoo, dict.fromkeys(["a/one.pb", "a/two.pb", "b/one.pb"], build_graph()))
    result = run(zoo, output_directory, "--dry-run", "--only", "a/*", "--exclude", "*two")
    assert result.status == 0
    assert "a/one.tflite" in result.text and "1 of 1 to convert" in result.text
    assert not output_directory.exists()


@pytest.mark.parametrize(
    ("source", "target", "flags", "message"),
    [
        ("missing", "out", [], "does not exist"),
        ("zoo/empty", "out", [], "no models"),
        ("zoo", "zoo", [], "the zoo itself"),
        ("zoo", "zoo/a.pb", [], "is a file"),
        ("zoo", ".", [], "would overwrite"),
        ("zoo", "ray/session_1/runtime_resources/working_dir_files/_ray_pkg_1/out", [], "temporary working directory"),
        ("zoo", "out", ["--only", "aa"], "Did you mean 'a'?"),
        ("zoo", "out", ["--baseline", "nowhere"], "does not exist"),
        ("zoo", "out", ["--ray", "head"], "HOST:PORT"),
    ],
)
def test_bad_usage_is_rejected(run, tmp_path, source, target, flags, message):
    write_files(
        tmp_path / "zoo", {"a.pb": build_graph(), "empty/notes.txt": "", "b.tflite": "x", "zoo/b.pb": build_graph()}
    )
    result = run(tmp_path / source, tmp_path / target, *flags)
    assert result.status == 2
    assert message in result.text
    assert read_outputs(tmp_path) == {"zoo/b.tflite": b"x"}


def test_directories_that_link_to_each_other_are_searched_once(zoo):
    write_files(zoo, {f"d{index}/notes.txt": "" for index in range(6)} | {"d3/a.pb": "x"})
    for source, target in itertools.permutations(range(6), 2):
        (zoo / f"d{source}/to{target}").symlink_to(zoo / f"d{target}")
    assert list(plan_outputs(zoo)) == ["d3/a"]
    assert list(plan_outputs(zoo / "d0")) == ["to3/a"]
    assert len(list(Catalog().iterate_files(str(zoo)))) == 7


def test_a_link_to_one_model_is_a_model(zoo):
    write_files(zoo, {"v2/saved_model.pb": "x", "a.pb": "x"})
    for name, target in {"latest": "v2", "b.pb": "a.pb", "v2/self": "."}.items():
        (zoo / name).symlink_to(target)
    assert list(plan_outputs(zoo)) == ["a", "b", "latest", "v2"]
