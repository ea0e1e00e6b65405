from tests.batch.support import build_graph, write_files


def test_an_internal_error_keeps_its_redacted_traceback_in_the_report(run, zoo, output_directory):
    write_files(zoo, {"a.pb": build_graph(), "a.pb.fault": "bug", "b.pb": build_graph(), "c.pb": "not a model"})
    result = run(zoo, output_directory)
    log = result.models["a"]["log"]
    assert "Traceback" in log and "in _inject_fault" in log and "ZeroDivisionError: injected s3://user:***@" in log
    assert "log" not in result.models["b"] and result.models["c"]["log"] == ""
    assert f"{output_directory}/report.json" in result.text
    assert "Traceback" not in result.text and "pass fuse_ops" not in result.text
    assert not any(b"hunter2" in file.read_bytes() for file in output_directory.rglob("*") if file.is_file())


def test_verbose_prints_the_log_of_every_attempt_and_shares_the_cache(run, zoo, output_directory):
    write_files(zoo, {"a.pb": build_graph(), "a.pb.fault": "crash once", "b.pb": build_graph()})
    text = run(zoo, output_directory, "--verbose").text
    assert "a: Fatal Python error: Aborted" in text
    assert text.count("a: pass fuse_ops: ") == text.count("b: pass fuse_ops: ") == 1
    assert run(zoo, output_directory).statuses == {"a": "cached", "b": "cached"}
