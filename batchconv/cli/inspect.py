"""`batchconv inspect`. It succeeds whenever it can describe the model, also one that would not convert."""

import argparse
import json
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path

from batchconv._utils.printing import sanitize_text
from batchconv.cli import DONE
from batchconv.cli.flags import add_option_flags, get_explicit_options
from batchconv.cli.target_summary import format_target_report
from batchconv.diagnostics import ConversionError
from batchconv.inspection import Inspection, inspect
from batchconv.inspection.contents import UNKNOWN_DTYPE
from batchconv.result import Endpoint, Signature

_WIDTH = 100


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a GraphDef, SavedModel, checkpoint, Keras file or .tflite")
    parser.add_argument("--json", action="store_true", help="print the same as JSON")
    add_option_flags(
        parser, excluded=("verify", "require_verified", "recorded", "output_format", "dump_graphviz", "overwrite")
    )


def run(arguments: argparse.Namespace) -> int:
    inspection = inspect(arguments.model, **get_explicit_options(arguments))
    if arguments.json:
        problems = [
            {**problem.origin._asdict(), "reason": problem.reason, "hint": problem.hint, "kind": problem.kind}
            for problem in inspection.problems
        ]
        print(json.dumps(asdict(inspection) | {"problems": problems}, indent=2))
    else:
        print(*map(sanitize_text, _format_lines(inspection)), sep="\n")
    return DONE


def _format_lines(inspection: Inspection) -> Iterator[str]:
    contents = inspection.contents
    yield f"{inspection.path}: {inspection.kind}, {inspection.bytes:,} bytes"
    yield from (f"  {name}: {value}" for name, value in contents.facts.items())
    if contents.min_runtime:
        yield f"  minimum runtime: {contents.min_runtime}"
    yield from _format_signatures(contents.signatures, contents.guessed)
    yield from _format_counts(contents.operators)
    yield ""
    if (converted := inspection.converted) is None:
        yield from f"It would not convert. {ConversionError(inspection.problems)}".split("\n")
        return
    yield f"It converts, to {converted.bytes:,} bytes for runtime {converted.min_runtime} or later."
    if converted.signatures != contents.signatures:
        yield from _format_signatures(converted.signatures, guessed=False)
    yield from _format_counts(converted.operators)
    if converted.target is not None:
        yield from format_target_report(converted.target)
    yield from (f"  warning: {warning}" for warning in converted.warnings)


def _format_signatures(signatures: Mapping[str, Signature], guessed: bool) -> Iterator[str]:
    for key, signature in signatures.items():
        yield "  likely inputs and outputs" if guessed else f"  signature {key}"
        yield from (f"    input   {_format_endpoint(endpoint)}" for endpoint in signature.inputs)
        yield from (f"    output  {_format_endpoint(endpoint)}" for endpoint in signature.outputs)


def _format_endpoint(endpoint: Endpoint) -> str:
    if endpoint.dtype == UNKNOWN_DTYPE:
        return endpoint.name
    shape = " of unknown rank" if endpoint.shape is None else str(endpoint.shape).replace("-1", "?")
    return f"{endpoint.name}: {endpoint.dtype}{shape}"


def _format_counts(counts: Mapping[str, int]) -> list[str]:
    sorted_counts = sorted(counts.items(), key=lambda pair: -pair[1])
    listed = ", ".join(f"{name}={count}" for name, count in sorted_counts)
    return textwrap.wrap(f"{sum(counts.values())} ops: {listed}", _WIDTH, initial_indent="  ", subsequent_indent="    ")
