"""`batchconv run`."""

import argparse
import math
import os
import sys
from collections.abc import Callable
from contextlib import closing

from batchconv._utils.printing import sanitize_lines
from batchconv.batch import storage
from batchconv.batch.errors import RunError
from batchconv.batch.records import ExecutionPolicy
from batchconv.batch.reports.baseline import Thresholds
from batchconv.batch.reports.json_report import list_unexpected_failures
from batchconv.batch.runner import Run, RunRequest
from batchconv.cli import BAD_USAGE, DONE, FAILED, INTERRUPTED, WORSE_THAN_BASELINE, run_summary
from batchconv.cli.flags import add_option_flags, add_verbose_flag, get_explicit_options
from batchconv.cli.progress import ProgressDisplay, print_notice
from batchconv.cli.run_signals import defer_interrupts


def _make_number_parser(minimum: float, number_type: Callable[[str], float]) -> Callable[[str], float]:
    def parse_number(text: str) -> float:
        if not minimum <= (value := number_type(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"expected a finite number of at least {minimum}; got {text}")
        return value

    return parse_number


def configure(parser: argparse.ArgumentParser) -> None:
    policy, thresholds = ExecutionPolicy(), Thresholds()
    add = parser.add_argument
    add("zoo", metavar="ZOO", help="a directory of models, one model or a YAML manifest, as a path or URI")
    add(
        "-o", "--output", required=True, metavar="OUT", help="the directory for the files and reports, as a path or URI"
    )
    add("--only", action="append", default=[], metavar="GLOB", help="convert only the models whose name matches")
    add("--exclude", action="append", default=[], metavar="GLOB", help="skip the models whose name matches")
    add("--dry-run", action="store_true", help="list the planned jobs and write nothing")
    add("--force", action="store_true", help="ignore the cache")
    add_verbose_flag(parser, "log each worker's output, including each pass and its duration")

    group = parser.add_argument_group("workers")
    executor_group = group.add_mutually_exclusive_group()
    executor_group.add_argument(
        "--ray", metavar="ADDRESS", help="HOST:PORT, auto, or local to start one (default: RAY_ADDRESS)"
    )
    executor_group.add_argument(
        "--no-ray", action="store_true", help="use local processes even where RAY_ADDRESS is set"
    )
    add = group.add_argument
    add(
        "-j",
        "--jobs",
        type=_make_number_parser(1, int),
        metavar="N",
        help="concurrent conversions (default: one for each core)",
    )
    add(
        "--timeout",
        type=_make_number_parser(0.001, float),
        metavar="SECONDS",
        help=f"for one attempt at one model (default: {policy.timeout:g})",
    )
    add(
        "--retries",
        type=_make_number_parser(0, int),
        metavar="N",
        help=f"after a crash, timeout, memory kill or storage error (default: {policy.retries})",
    )

    add = parser.add_argument_group("comparison").add_argument
    add(
        "--baseline",
        metavar="OLD_OUT",
        help="an earlier OUT or a directory of .tflite files; exit 3 if a model is worse",
    )
    add(
        "--max-size-growth",
        type=_make_number_parser(0, float),
        default=thresholds.size_growth,
        metavar="FRACTION",
        help="maximum relative growth of a file's size (default: %(default)s)",
    )
    add(
        "--max-error-growth",
        type=_make_number_parser(0, float),
        default=thresholds.error_growth,
        metavar="FRACTION",
        help="maximum increase of the verification error (default: %(default)s)",
    )
    add_option_flags(parser)


def _build_request(arguments: argparse.Namespace) -> RunRequest:
    if not arguments.zoo or not arguments.output or arguments.baseline == "":
        raise RunError("ZOO, --output and --baseline must not be empty strings")  # an unset shell variable, most likely
    policy = {name: value for name in ("timeout", "retries") if (value := getattr(arguments, name)) is not None}
    return RunRequest(
        zoo=storage.locate(arguments.zoo),
        output_directory=storage.locate(arguments.output),
        baseline=arguments.baseline and storage.locate(arguments.baseline),
        ray=None if arguments.no_ray else arguments.ray or os.environ.get("RAY_ADDRESS") or None,
        jobs=arguments.jobs,
        only=arguments.only,
        exclude=arguments.exclude,
        force=arguments.force,
        thresholds=Thresholds(arguments.max_size_growth, arguments.max_error_growth),
        settings=get_explicit_options(arguments) | policy,
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        batch_run = Run(_build_request(arguments))
        if arguments.dry_run:
            batch_run.load_cached_results()
        else:
            with (
                closing(ProgressDisplay(heartbeat=True)) as display,
                defer_interrupts(display.handle_event) as on_progress,
            ):
                report = batch_run.execute(on_progress)
    except (RunError, OSError) as error:
        message = storage.describe_error(error) if isinstance(error, OSError) else str(error)
        print("batchconv:", sanitize_lines(message), file=sys.stderr)
        return BAD_USAGE
    if arguments.dry_run:
        print(run_summary.format_plan(batch_run.jobs, batch_run.results))
        return DONE
    print(run_summary.format_summary(report, batch_run.request.output_directory))
    if not report["complete"]:
        print_notice("Interrupted. Run the same command to resume.")
        return INTERRUPTED
    if report["baseline"] and report["baseline"]["regressions"]:
        return WORSE_THAN_BASELINE
    return FAILED if list_unexpected_failures(report) else DONE
