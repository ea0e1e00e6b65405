import os
import subprocess
import sys

import pytest

import batchconv
from batchconv.cli import main
from tests.batch.support import make_environment
from tests.graphs import constant, node, placeholder, write


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nodes = placeholder("x", -1, 2), constant("c", [1, 2]), node("e", "Exp", "c"), node("sum", "AddV2", "x", "e")
    write(tmp_path / "m.pb", *nodes, node("y", "Relu", "sum"))
    return ["convert", "m.pb", "-o", "out/m.tflite"]


def test_explain_shows_what_each_pass_did(model, capsys):
    assert main([*model, "--explain", "--inputs", "x", "--outputs", "y", "--input-shape", "x=3,?"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    for part in ("ResolveConstantUnaryOperator 1 EXP", "1 fuse_activation", "Lower: unchanged", "verified against"):
        assert part in printed


def test_every_problem_is_listed_in_one_message(tmp_path, capsys):
    nodes = placeholder("x", 2), node("a", "Frob", "x"), node("b", "Frob", "a"), node("c", "Mul", "x", "lost")
    assert main(["convert", str(write(tmp_path / "m.pb", *nodes)), "-o", str(tmp_path / "m.tflite")]) == 1
    message = capsys.readouterr().err
    assert "Frob 'a'" in message and "'b'" in message and "'lost'" in message and "Traceback" not in message


def test_a_misspelt_name_gets_a_suggestion(model, capsys):
    assert main([*model, "--outputs", "summ"]) == 1
    assert "Did you mean 'sum'?" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [["--input-shape", "1,2"], ["--device", "tpu"], ["--outp", "y"]])
def test_bad_usage_is_status_2(model, flags):
    with pytest.raises(SystemExit, match="2"):
        main(model + flags)


def test_a_flag_that_does_not_apply_is_not_ignored(model, capsys):
    assert main([*model, "--signature", "serve"]) == 2
    assert "does not apply to a GraphDef" in capsys.readouterr().err


def test_an_unknown_keyword_gets_a_suggestion():
    with pytest.raises(TypeError, match="Did you mean 'verify'"):
        batchconv.convert("a", "b", verfy=False)


def test_help_and_version(capsys):
    for words, text in ((["--version"], batchconv.__version__), (["convert", "--help"], "one model to TFLite.")):
        with pytest.raises(SystemExit, match="0"):
            main(words)
        assert text in capsys.readouterr().out


def test_an_op_cannot_write_control_codes(tmp_path, capsys):
    source = write(tmp_path / "m.pb", placeholder("x", 2), node("y", "Frob\x1b[2J", "x"))
    assert main(["convert", str(source), "-o", str(tmp_path / "m.tflite")]) == 1
    assert "Frob\\x1b[2J" in capsys.readouterr().err


def test_a_closed_pipe_is_no_traceback(model):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "batchconv", "inspect", "m.pb"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, env=make_environment())
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_converting_imports_nothing_heavy(model):
    heavy = "{'tensorflow', 'keras', 'ray', 'cupy', 'h5py', 'pydantic', 'rich', 'fsspec'}"
    code = f"import sys; from batchconv.cli import main; main({model}); print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1] == "set()"
