import os
import subprocess
import sys
import threading

import psutil
import pytest

from batchconv._utils.supervisor import CancelledError, ProcessExitError, SupervisedProcess
from tests.batch.support import has_exited, wait_until

SCRIPT = """
import os, time

def serve_requests(requests, prefix):
    for action, value in requests:
        yield {"echo": lambda text: prefix + text, "print": print, "sleep": time.sleep, "exit": os._exit,
               "signal": lambda number: os.kill(os.getpid(), number)}[action](value)
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    return str(tmp_path / "script.py")


@pytest.fixture(params=[False, True], ids=["process", "process_group"])
def process_group(request):
    return request.param


@pytest.fixture
def process(script, process_group):
    supervised = SupervisedProcess(script, ["re: "], {}, process_group=process_group)
    yield supervised
    supervised.stop()
    assert not supervised.is_running()


def call_process(process, *request, timeout=60, cancelled=None):
    process.send(request)
    return process.receive(timeout, cancelled)


def test_printed_text_goes_to_the_log_redacted(process):
    assert call_process(process, "print", "s3://user:hunter2@bucket") is None
    assert process.drain_log() == "s3://user:***@bucket\n"
    call_process(process, "print", "next")
    assert process.drain_log() == "next\n"
    assert call_process(process, "echo", "x") == "re: x"


def test_output_during_interpreter_start_up_is_skipped(script, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('banner', end='', flush=True)")
    process = SupervisedProcess(script, [""], {"PYTHONPATH": str(tmp_path)})
    assert call_process(process, "echo", "x") == "x"


@pytest.mark.parametrize(
    ("message", "description", "is_out_of_memory"),
    [(("exit", 3), "exit status 3", False), (("signal", 15), "Terminated", False), (("signal", 9), "Killed", True)],
)
def test_an_exit_is_classified(process, message, description, is_out_of_memory):
    with pytest.raises(ProcessExitError, match=description) as raised:
        call_process(process, *message)
    assert raised.value.is_out_of_memory == is_out_of_memory


def test_a_timeout_is_not_reported_as_a_memory_kill(process):
    with pytest.raises(TimeoutError):
        call_process(process, "sleep", 600, timeout=0.05)


def test_cancellation_interrupts_a_request(process):
    cancelled = threading.Event()
    cancelled.set()
    with pytest.raises(CancelledError):
        call_process(process, "sleep", 600, cancelled=cancelled)


def test_a_busy_child_exits_when_its_parent_is_killed(script, process_group):
    program = f"""
import sys
from batchconv._utils.supervisor import SupervisedProcess
process = SupervisedProcess(sys.argv[1], [""], {{}}, process_group={process_group})
process.send(("echo", ""))
process.receive(60)
process.send(("sleep", 600))
print(process.popen.pid, flush=True)
process.receive(600)
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", program, script], stdout=subprocess.PIPE, env=environment) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    wait_until(lambda: has_exited(child))
