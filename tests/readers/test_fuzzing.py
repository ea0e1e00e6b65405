import pytest

from tests.readers.fuzzing import TARGETS, run_fuzz_case


@pytest.mark.parametrize("target", TARGETS)
def test_corrupted_file_converts_or_is_rejected(target, tmp_path):
    assert {run_fuzz_case(target, seed, tmp_path) for seed in range(80)} == {"converted", "refused"}
