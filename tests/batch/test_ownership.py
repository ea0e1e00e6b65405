"""A run replaces only the files that a run wrote."""

import shutil
import stat

import pytest

from batchconv.batch.executors.scheduler import Scheduler
from tests.batch.support import assert_computes, build_graph, write_files


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.parametrize("name", ["report.json", "report.html", "junit.xml", "nets/a.tflite"])
def test_a_foreign_file_is_replaced_only_with_overwrite(run, zoo, output_directory, name):
    write_files(zoo, {"nets/a.pb": build_graph(), "b.pb": build_graph()})
    before = read_tree(write_files(output_directory, {name: '{"version": 1}'}))
    for flags in ([], ["--force"], ["--dry-run"]):
        result = run(zoo, output_directory, *flags)
        assert (result.status, name in result.text, "--overwrite" in result.text) == (2, True, True)
        assert read_tree(output_directory) == before
    assert run(zoo, output_directory, "--overwrite").status == 0
    assert run(zoo, output_directory).statuses == {"nets/a": "cached", "b": "cached"}


def test_a_foreign_file_in_a_used_directory_is_kept(run, zoo, output_directory):
    run(write_files(zoo, {"a.pb": build_graph(), "broken.pb": build_graph(op="Frobnicate")}), output_directory)
    write_files(
        output_directory,
        {"broken.tflite": "written by hand", "junit.xml": "<testsuites><testsuite name='pytest'/></testsuites>"},
    )
    assert "did not write: broken.tflite, junit.xml." in run(zoo, output_directory).text
    assert run(zoo, output_directory, "--overwrite").status == 1  # the model fails, so the file stays foreign
    assert run(write_files(zoo, {"broken.pb": build_graph()}), output_directory).status == 2
    assert (output_directory / "broken.tflite").read_text() == "written by hand"


def test_overwrite_in_a_manifest_applies_to_its_entry(run, zoo, output_directory):
    write_files(zoo, {"a.pb": build_graph(), "b.pb": build_graph()})
    write_files(zoo, {"zoo.yaml": "version: 1\nmodels: [{source: a.pb, overwrite: true}, b.pb]"})
    write_files(output_directory, {"a.tflite": "x", "b.tflite": "x"})
    assert "did not write: b.tflite." in run(zoo / "zoo.yaml", output_directory).text


def test_deployed_files_survive_as_their_own_baseline(run, zoo, output_directory, tmp_path):
    run(write_files(zoo, {"a.pb": build_graph()}), output_directory)
    deployed = write_files(tmp_path / "app", {"a.tflite": (output_directory / "a.tflite").read_bytes()})
    assert run(write_files(zoo, {"a.pb": build_graph(1)}), deployed, "--baseline", deployed).status == 2
    assert_computes(deployed / "a.tflite", 0)
    assert run(zoo, output_directory, "--baseline", output_directory).status == 0


def test_an_output_that_a_killed_run_did_not_record_is_replaced(run, zoo, output_directory, monkeypatch):
    def publish_and_exit(_):
        write_files(output_directory, {"a.tflite": "published, but not yet in the cache"})
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Scheduler, "iterate_results", publish_and_exit)
        run(write_files(zoo, {"a.pb": build_graph()}), output_directory)
    assert run(zoo, output_directory).statuses == {"a": "converted"}


@pytest.mark.parametrize("removed", [".batchconv/outputs.json", ".batchconv"])
def test_a_directory_without_an_index_is_recognized(run, zoo, output_directory, removed):
    run(
        write_files(zoo, {"a.pb": build_graph(), "b.pb": build_graph(), "c.pb": build_graph(op="Frobnicate")}),
        output_directory,
    )
    run(
        write_files(zoo, {"b.pb": build_graph(op="Frobnicate")}), output_directory
    )  # neither the report nor the cache names b.tflite now
    shutil.rmtree(output_directory / removed) if (output_directory / removed).is_dir() else (
        output_directory / removed
    ).unlink()
    write_files(zoo, dict.fromkeys(["a.pb", "b.pb", "c.pb"], build_graph(1)))
    write_files(output_directory, {"c.tflite": "written by hand"})
    assert "did not write: c.tflite." in run(zoo, output_directory).text
    assert run(zoo, output_directory, "--only", "a").status == 0
    assert run(zoo, output_directory, "--only", "b").status == 0
    assert_computes(output_directory / "b.tflite", 1)


def test_outputs_and_reports_keep_their_mode(run, zoo, output_directory):
    run(write_files(zoo, {"a.pb": build_graph()}), output_directory)
    paths = [output_directory / name for name in ("a.tflite", "report.json", "report.html", "junit.xml")]
    for path in paths:
        path.chmod(0o640)
    assert run(zoo, output_directory, "--force").statuses == {"a": "converted"}
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o640}


def test_stale_outputs_are_listed_and_kept(run, zoo, output_directory):
    write_files(output_directory, {"foreign.tflite": "x"})
    assert (
        run(write_files(zoo, dict.fromkeys(["a.pb", "b.pb", "removed.pb"], build_graph())), output_directory).report[
            "stale"
        ]
        == []
    )
    (zoo / "removed.pb").unlink()
    assert run(zoo, output_directory, "--only", "a").report["stale"] == ["removed.tflite"]
    result = run(write_files(zoo, {"b.pb": build_graph(op="Frobnicate")}), output_directory)
    assert result.report["stale"] == ["b.tflite", "removed.tflite"]
    assert "Stale output of an earlier run: removed.tflite" in result.text
    (output_directory / "removed.tflite").unlink()
    assert run(zoo, output_directory).report["stale"] == ["b.tflite"]
