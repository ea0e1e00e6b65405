from tests.passes.random_graphs import FAILURE_STATUSES, generate_cases, run_case, run_seeds


def test_random_graphs(tmp_path):
    results = list(run_seeds(range(150), tmp_path))
    assert [result for result in results if result.status in FAILURE_STATUSES] == []
    assert sum(result.status == "correct" for result in results) > 135
    assert len({rule for result in results for rule in result.rules}) > 30


def test_incorrect_output_is_detected(tmp_path):
    case = next(case for case in generate_cases(range(3)) if case.runs)
    runs = [
        (feed, [y + 0.01 * (1 + abs(y).max()) for y in expected], tolerance) for feed, expected, tolerance in case.runs
    ]
    assert run_case(case._replace(runs=runs), tmp_path).status == "incorrect"
