"""Convert seeded random graphs, and compare LiteRT's outputs with TensorFlow's.

python -m tests.passes.random_graphs --count 5000
"""

import argparse
import multiprocessing
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

import batchconv
from tests.oracle import RESOLVERS, run_litert
from tests.passes.random_graph_builder import RandomGraphBuilder

FAILURE_STATUSES = ("incorrect", "unrunnable", "crashed", "rejected")

_GRAPHS_PER_SESSION = 10
_TOLERANCE = 1e-4
_PERTURBATION = 3e-6  # relative to the largest input magnitude


class Case(NamedTuple):
    seed: int
    steps: list[str]
    graph_def: bytes
    input: str
    outputs: list[str]
    runs: list  # for each feed that TensorFlow accepts: the feed, the expected outputs and their tolerances


class CaseResult(NamedTuple):
    seed: int
    status: str  # "correct", one of FAULTS, or "invalid" if TensorFlow cannot run the graph either
    detail: str = ""
    rules: tuple[str, ...] = ()


def _compute_expected(session, builder, feed):
    """Return `feed`, the expected outputs, and tolerances that grow with each output's sensitivity to input noise."""
    noise = np.random.default_rng(builder.seed).uniform(-1, 1, feed.shape) * _PERTURBATION * np.abs(feed).max()
    fetches = builder.outputs, builder.dynamic_tensors
    try:
        (expected_outputs, intermediates), (perturbed, _) = (
            session.run(fetches, {builder.input: x}) for x in (feed, feed + noise)
        )
    except tf.errors.OpError:
        return None
    # If a window exceeds the image, TensorFlow returns no pixel and XNNPACK returns one, for any conversion.
    if not all(y.size and np.isfinite(y).all() for y in expected_outputs) or not all(y.size for y in intermediates):
        return None
    tolerance = [
        _TOLERANCE * max(np.abs(y).max(), 0.1) + 4 * np.abs(y - z).max() for y, z in zip(expected_outputs, perturbed)
    ]
    return feed, expected_outputs, tolerance


def generate_cases(seeds):
    """Several graphs share a session, each under a name scope of its own."""
    with tf.Graph().as_default() as graph:
        builders = []
        for seed in seeds:
            with tf.name_scope(f"seed{seed}"):
                builders.append(RandomGraphBuilder(seed))
    graph_defs = {f"seed{seed}": tf.compat.v1.GraphDef(versions=graph.graph_def_versions) for seed in seeds}
    for node in graph.as_graph_def().node:
        graph_defs[node.name.partition("/")[0]].node.append(node)
    config = tf.compat.v1.ConfigProto(
        graph_options={"rewrite_options": {"disable_meta_optimizer": True}, "optimizer_options": {"opt_level": -1}},
        inter_op_parallelism_threads=-1,
        intra_op_parallelism_threads=1,
    )
    with tf.compat.v1.Session(graph=graph, config=config) as session:
        for builder, graph_def in zip(builders, graph_defs.values()):
            runs = [run for feed in builder.feeds if (run := _compute_expected(session, builder, feed))]
            names = [y.op.name for y in builder.outputs]
            yield Case(builder.seed, builder.steps, graph_def.SerializeToString(), builder.input.op.name, names, runs)


def run_case(case, directory):
    source, output = directory / f"{case.seed}.pb", directory / f"{case.seed}.tflite"
    source.write_bytes(case.graph_def)
    try:
        result = batchconv.convert(source, output, [case.input], case.outputs, verify=False)
    except batchconv.ConversionError as error:
        return CaseResult(case.seed, "rejected", str(error))
    except Exception as error:
        return CaseResult(case.seed, "crashed", repr(error))
    for feed, expected_outputs, tolerances in case.runs:
        for resolver in RESOLVERS:
            try:
                results = run_litert(output, {case.input: feed}, resolver=resolver)
            except (RuntimeError, ValueError) as error:
                return CaseResult(case.seed, "unrunnable", f"{resolver.name}: {error}")
            for name, expected, tolerance in zip(case.outputs, expected_outputs, tolerances):
                actual = results[name]
                if actual.shape != expected.shape:
                    return CaseResult(
                        case.seed, "incorrect", f"{resolver.name}: {name} is {actual.shape}, not {expected.shape}"
                    )
                if not (error := np.abs(actual - expected).max()) <= tolerance:
                    return CaseResult(
                        case.seed,
                        "incorrect",
                        f"{resolver.name}: {name} has absolute error {error:.3g} > {tolerance:.3g}",
                    )
    source.unlink()
    output.unlink()
    rules = [rule for report in result.passes if report.name in ("Simplify", "Fuse") for rule in report.did]
    return CaseResult(case.seed, "correct", rules=tuple(rules))


def run_seeds(seeds, directory):
    """The files of failing graphs stay in `directory`. LiteRT may abort its process, so a child runs it."""
    child = None
    for start in range(0, len(seeds), _GRAPHS_PER_SESSION):
        for case in generate_cases(seeds[start : start + _GRAPHS_PER_SESSION]):
            if not case.runs:
                yield CaseResult(case.seed, "invalid")
                continue
            child = child or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            try:
                case_result = child.submit(run_case, case, directory).result()
            except BrokenProcessPool:
                child, case_result = None, CaseResult(case.seed, "unrunnable", "the child process terminated")
            yield case_result._replace(detail=f"{case_result.detail} ({', '.join(case.steps)})")
    if child:
        child.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="keep the files of failing graphs here")
    args = parser.parse_args()
    statuses, rules = Counter(), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        directory = args.keep or Path(scratch)
        directory.mkdir(parents=True, exist_ok=True)
        for case_result in run_seeds(range(args.first, args.first + args.count), directory):
            statuses[case_result.status] += 1
            rules.update(case_result.rules)
            if case_result.status in FAILURE_STATUSES:
                print(f"seed {case_result.seed}: {case_result.status}: {case_result.detail}", flush=True)
    print("Graphs in which each rule fired:", *(f"{rule} {count}" for rule, count in rules.most_common()), sep="\n  ")
    print(*(f"{count} {status}" for status, count in statuses.most_common()), sep=", ")
    return int(any(statuses[failure] for failure in FAILURE_STATUSES))


if __name__ == "__main__":
    sys.exit(main())
