"""Running one signature of both files on the same inputs, and comparing the outputs."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from batchconv.comparison.inputs import UserInputs, dequantize_arrays
from batchconv.comparison.interface import SignaturePair
from batchconv.comparison.metrics import ErrorStatistics
from batchconv.comparison.model_file import ModelFile
from batchconv.comparison.result import Change, ChangeKind, OutputMeasurement, Thresholds
from batchconv.diagnostics import ConversionError, Origin, Problem
from batchconv.interpreter import ResourceLimitError
from batchconv.ir.types import FLOATS
from batchconv.verify.comparison import compute_difference, get_tolerance
from batchconv.verify.dataflow import Dataflow, find_random_nodes
from batchconv.verify.input_generation import Feeds, fill_quantized_ranges, generate_range_variants, shuffle_elements
from batchconv.verify.input_search import InputSearch
from batchconv.verify.litert_process import RuntimeFailure
from gpu_kernels import HostArray

_CALLS_PER_REQUEST = 8
_SHUFFLED_SAMPLE_COUNT, _RANGE_VARIANT_COUNT = 3, 2
_MAX_QUANTIZATION_STEPS = 1.5  # one step, and the rounding of its dequantization
_DATA_HINT = "Pass real inputs with --calibration or --recorded"


class _NewFileFailure(Exception):
    """The new file fails on inputs that the old file runs."""


class OutputComparison:
    def __init__(self, old: ModelFile, new: ModelFile, pair: SignaturePair, thresholds: Thresholds) -> None:
        self._pair, self._thresholds, self._graph = pair, thresholds, old.model.signatures[pair.old.key]
        self._is_quantized, self._tolerance = old.is_quantized or new.is_quantized, max(old.tolerance, new.tolerance)
        self._qualifier = f" of {pair.old.key!r}" if len(old.entry_points) > 1 else ""
        self._random_nodes = find_random_nodes(self._graph)
        self._discontinuous_nodes = Dataflow(self._graph).find_dependents(
            node for node in self._graph.walk() if node.op.discontinuous
        )
        self._statistics = defaultdict[str, ErrorStatistics](ErrorStatistics)
        self._accuracies: dict[str, list[ErrorStatistics]] = {}  # of the old and the new file
        self._xnnpack = True
        self.measurements: list[OutputMeasurement] = []

    def find_changes(self, inputs: UserInputs) -> Iterator[Change]:
        """Yield the changes, and fill `measurements`."""
        sources = [name for name, x in (("recorded", inputs.recorded_feeds), ("calibration", inputs.calibration)) if x]
        try:
            if set(self._pair.inputs.values()) != self._pair.new.inputs.keys():
                skip_reason = "the new file has inputs that the old file lacks"
            else:
                skip_reason = self._run_user_inputs(inputs) if sources else self._run_generated_inputs()
        except _NewFileFailure as error:
            detail = f"the new file fails on inputs{self._qualifier} that the old file runs: {error}"
            yield Change(ChangeKind.EXECUTION, detail)
            return
        except RuntimeFailure as error:
            skip_reason = f"the old file does not run: {error}"
        except (ResourceLimitError, MemoryError) as error:
            skip_reason = str(error) or "there is not enough memory"
        if skip_reason:
            yield Change(ChangeKind.UNVERIFIED, f"the outputs{self._qualifier} were not compared: {skip_reason}")
            return
        for name in self._pair.outputs:
            yield from self._check_output(name, " and ".join(sources) or "generated")

    def _run_user_inputs(self, inputs: UserInputs) -> str:
        if (feeds := inputs.recorded_feeds) is not None:
            old_outputs = self._run_old_file([feeds, feeds])  # the second call shows the state
            new_outputs = self._compare_new_file([feeds, feeds], old_outputs)
            for name in inputs.recorded_outputs.keys() & self._pair.outputs.keys():
                self._measure_accuracy(name, inputs.recorded_outputs[name], old_outputs[0], new_outputs[0])
        for calls in itertools.batched(inputs.calibration or (), _CALLS_PER_REQUEST, strict=False):
            self._compare_new_file(calls, self._run_old_file(calls))
        return ""

    def _measure_accuracy(self, name: str, expected: HostArray, old_outputs: Feeds, new_outputs: Feeds) -> None:
        arrays = old_outputs[name], new_outputs[name]
        if all(array.shape != expected.shape for array in arrays):
            reason = f"the array {name!r} has shape {list(expected.shape)}, but that output has {list(arrays[0].shape)}"
            raise ConversionError([Problem(Origin("recorded", "option"), reason)])
        self._accuracies[name] = [ErrorStatistics(), ErrorStatistics()]
        for statistics, array in zip(self._accuracies[name], arrays):
            statistics.add_sample(array, expected)

    def _run_generated_inputs(self) -> str:
        """Return why the comparison is inconclusive, or ""."""
        search, failure = InputSearch(self._graph), RuntimeFailure()
        samples: list[tuple[Feeds, Feeds]] = []  # the inputs and the old file's outputs
        for feeds in search:
            calls = self._create_calls(feeds, is_first=not samples)
            try:
                old_outputs = self._run_old_file(calls)
            except RuntimeFailure as error:
                failure = error
                continue
            if search.record_outputs(feeds, old_outputs[0]):
                self._compare_new_file(calls, old_outputs)
                samples += zip(calls, old_outputs)
        if not samples:
            raise failure
        # These ranges would be outside those that a quantized file was calibrated for.
        variants = () if self._is_quantized else generate_range_variants(self._graph, samples[0][0])
        for feeds in itertools.islice(variants, _RANGE_VARIANT_COUNT):
            with suppress(RuntimeFailure):
                self._compare_new_file([feeds], old_outputs := self._run_old_file([feeds]))
                samples.append((feeds, old_outputs[0]))
        inputs_vary, outputs_vary = (_has_variation(series) for series in zip(*samples))
        if inputs_vary and not outputs_vary and all(map(self._is_output_equivalent, self._pair.outputs)):
            return f"the old file returns the same values for all generated inputs. {_DATA_HINT}"
        return ""

    def _create_calls(self, feeds: Feeds, is_first: bool) -> list[Feeds]:
        generator = np.random.default_rng(0)
        feeds = dequantize_arrays(fill_quantized_ranges(self._graph, feeds, generator), self._graph.inputs)
        return [feeds, *(shuffle_elements(feeds, generator) for _ in range(_SHUFFLED_SAMPLE_COUNT if is_first else 0))]

    def _run_old_file(self, calls: Sequence[Feeds]) -> list[Feeds]:
        """Use XNNPACK, as applications do by default, unless the old file runs only on the built-in kernels."""
        with suppress(RuntimeFailure):
            self._xnnpack = True
            return self._pair.old.run_calls(calls, xnnpack=True)
        self._xnnpack = False
        return self._pair.old.run_calls(calls, xnnpack=False)

    def _compare_new_file(self, calls: Sequence[Feeds], old_outputs: list[Feeds]) -> list[Feeds]:
        """Accumulate the differences from `old_outputs`, and return the new outputs under their old names."""
        pair = self._pair
        renamed_calls = [{new_name: feeds[name] for name, new_name in pair.inputs.items()} for feeds in calls]
        try:
            call_outputs = pair.new.run_calls(renamed_calls, self._xnnpack)
        except (RuntimeFailure, ResourceLimitError, MemoryError, ValueError) as error:  # the last is a failed cast
            raise _NewFileFailure(str(error) or "there is not enough memory") from error
        new_outputs = [{name: arrays[new_name] for name, new_name in pair.outputs.items()} for arrays in call_outputs]
        for expected, actual in zip(old_outputs, new_outputs, strict=True):
            for name, array in actual.items():
                self._statistics[name].add_sample(array, expected[name])
        return new_outputs

    def _is_output_equivalent(self, name: str) -> bool:
        statistics, type = self._statistics[name], self._pair.old.outputs[name].type
        if statistics.worst.error <= self._tolerance:
            return True
        if type.quant and statistics.max_absolute_error <= _MAX_QUANTIZATION_STEPS * max(type.quant.scales):
            return True
        # Float rounding can change a few results of an op such as ARG_MAX.
        is_label = type.dtype not in FLOATS and self._graph.outputs[name] in self._discontinuous_nodes
        return (self._is_quantized or is_label) and statistics.compute_snr_db(True) >= self._thresholds.min_snr

    def _check_output(self, name: str, source: str) -> Iterator[Change]:
        statistics, subject = self._statistics[name], f"output {name!r}{self._qualifier}"
        if self._graph.outputs[name] in self._random_nodes:
            yield Change(ChangeKind.UNVERIFIED, f"{subject} was not compared: it depends on a random operator")
            return
        if not statistics.element_count and not statistics.worst.error:
            detail = f"{subject} was not compared: it has no finite value on the {source} inputs. {_DATA_HINT}"
            yield Change(ChangeKind.UNVERIFIED, detail)
            return
        snr_db = statistics.compute_snr_db(centered=True)
        accuracies_db = [x.compute_snr_db() for x in self._accuracies.get(name, ())]
        self.measurements.append(
            OutputMeasurement(self._pair.old.key, name, source, statistics.sample_count, snr_db, *accuracies_db)
        )
        if not self._is_output_equivalent(name):
            detail = f"{subject} differs on {source} inputs, with an SNR of {snr_db} dB: {statistics.worst.description}"
            yield Change(
                ChangeKind.OUTPUTS, detail + (f". {_DATA_HINT}" if self._is_quantized and source == "generated" else "")
            )
        if accuracies_db and self._accuracies[name][1].worst.error > self._tolerance:
            old_db, new_db = accuracies_db
            if old_db - new_db > self._thresholds.max_accuracy_drop:
                detail = f"the SNR of {subject} against the recorded output fell from {old_db} to {new_db} dB"
                yield Change(ChangeKind.ACCURACY, detail)


def _has_variation(series: Sequence[Feeds]) -> bool:
    """Return whether any array differs from that of the first sample by more than float32 rounding."""
    tolerance = get_tolerance(set())
    return any(
        compute_difference(x[name], first).error > tolerance for name, first in series[0].items() for x in series
    )
