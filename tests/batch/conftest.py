import pytest

from batchconv.cli import main
from tests.batch.support import FAULTS_DIRECTORY, Driver, RunResult, kill_process_tree


@pytest.fixture
def zoo(tmp_path):
    return tmp_path / "zoo"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs the command in this process with one worker, which avoids starting a driver process."""
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.syspath_prepend(FAULTS_DIRECTORY)

    def run_command(zoo, output_directory, *arguments, verify=False):
        flags = [*map(str, arguments), *([] if verify else ["--no-verify"])]
        status = main(["run", str(zoo), "-o", str(output_directory), "--jobs", "1", *flags])
        return RunResult.from_run(status, "".join(capsys.readouterr()), output_directory)

    return run_command


@pytest.fixture
def start(tmp_path):
    drivers = []

    def start_driver(*arguments, **keywords):
        drivers.append(Driver(*arguments, log=tmp_path / f"driver{len(drivers)}.log", **keywords))
        return drivers[-1]

    yield start_driver
    for driver in drivers:
        kill_process_tree(driver.process)
