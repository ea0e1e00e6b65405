"""Comparing a model with its reference. A false positive rejects a valid model, so each mismatch is traced first."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from batchconv.diagnostics import Origin, format_names
from batchconv.interpreter import InvalidValues, ResourceLimitError
from batchconv.ir import Graph, Node
from batchconv.ir.quantized_arrays import dequantize_array
from batchconv.ir.types import FLOATS, RESULTS
from batchconv.ops.control import While
from batchconv.ops.linear import BatchMatMul, WeightedOp
from batchconv.result import Verification
from batchconv.verify.comparison import (
    QUANTIZED_NOISE,
    Difference,
    compute_difference,
    compute_relative_noise,
    get_tolerance,
    is_comparison_inconclusive,
)
from batchconv.verify.dataflow import Dataflow, find_random_nodes, is_random_draw
from batchconv.verify.input_generation import WINDOW_OPS, Feeds
from batchconv.verify.input_search import InputSearch, require_window_fits
from batchconv.verify.limits import VerificationTimeoutError
from batchconv.verify.litert_process import InferenceOutputs
from batchconv.verify.models_under_test import (
    INTERNAL_ERROR_HINT,
    ModelUnderTest,
    check_model_loads,
    create_unverified_result,
    create_verification_error,
    run_comparison,
    select_weakest_result,
)
from batchconv.verify.per_tensor_comparison import PerTensorComparator, PrecisionComparator, SubgraphComparator
from batchconv.verify.precision import NARROWING_HINT, PrecisionProbe
from batchconv.verify.replacements import ReplacementIndex
from gpu_kernels import HostArray

_RECORDED_NOISE = 10**-0.5  # 10 dB, between a quantized model and the recording of its float source
_TYPICAL_ERROR_FRACTION = 0.02  # of the tolerance; a larger error may be the attenuated effect of an earlier bug
_LOOP_TIMEOUT_FACTOR = 20  # LiteRT's time over NumPy's, above which a loop counts as infinite

Outputs = list[list[HostArray]]  # for each call


class ReferenceComparison:
    def __init__(self, reference: Graph, model: ModelUnderTest, replacements: ReplacementIndex | None = None) -> None:
        self._reference, self._model = reference, model
        self._replacements = replacements or ReplacementIndex([])
        random_nodes = find_random_nodes(model.graph)
        self._random_outputs = [name for name, node in model.graph.outputs.items() if node in random_nodes]
        nodes = [*reference.walk(), *model.graph.walk()]
        self._ops = {node.op for node in nodes if node.inputs}
        self._quantized = any(node.type.quant for node in nodes)
        self._stateful = any(not op.pure for op in self._ops)
        self._tolerance = get_tolerance({node.dtype for node in nodes if node.inputs})

    def compare_with_recording(self, arrays: Feeds, lossy: bool) -> Verification:
        return run_comparison(self._model, partial(self._compare_on_recorded_inputs, arrays, lossy))

    def compare_with_reference(self, probe: PrecisionProbe | None = None) -> Verification:
        return run_comparison(self._model, partial(self._compare_on_generated_inputs, probe))

    def _compare_on_recorded_inputs(self, arrays: Feeds, lossy: bool) -> Verification:
        feeds = {name: arrays[name] for name in self._reference.inputs}
        if any(node.dtype != feeds[name].dtype for name, node in self._model.graph.inputs.items()):
            raise create_verification_error(
                Origin("recorded", "option"), "the recorded inputs do not have the file's input types"
            )
        errors = []
        for actual_outputs in self._model.run([feeds, feeds])[: 1 if self._stateful else 2]:
            for name, node in self._model.graph.outputs.items():
                if (expected_array := arrays.get(name)) is None or (lossy and expected_array.dtype not in FLOATS):
                    continue
                mismatch = (
                    compute_relative_noise(dequantize_array(np, actual_outputs[name], node.type), expected_array)
                    if lossy
                    else compute_difference(actual_outputs[name], expected_array, True)
                )
                if mismatch.error > (_RECORDED_NOISE if lossy else self._tolerance):
                    raise create_verification_error(
                        Origin(name, "output"), f"the output differs from the recorded one: {mismatch.description}"
                    )
                errors.append(mismatch.error)
        if not errors:
            return Verification(
                "loaded", note="none of the recorded outputs is a float, and quantization may change others"
            )
        return Verification("verified", "recorded outputs", max(errors))

    def _compare_on_generated_inputs(self, probe: PrecisionProbe | None) -> Verification:
        search, verifications = InputSearch(self._reference), list[Verification]()
        skip_reason: str | Exception = ""
        for attempt, feeds in enumerate(search):
            calls = [feeds, feeds]
            # The first input is usually valid, so the model under test runs concurrently with the reference.
            with nullcontext(lambda: None) if attempt else self._model.begin(calls) as wait:
                start = time.monotonic()
                try:
                    expected = self._compute_expected(calls, attempt)
                except InvalidValues as error:
                    skip_reason = f"no valid input could be generated ({error})"
                    continue
                except NotImplementedError:
                    skip_reason = "the model has an operator that batchconv cannot evaluate"
                    break
                except (ResourceLimitError, MemoryError) as error:
                    skip_reason = error.with_traceback(None)
                    if attempt:
                        break
                    continue  # the next input is smaller if any dimension is unknown
                outputs = dict(zip(self._reference.outputs, expected[0]))
                if not search.record_outputs(feeds, outputs):
                    continue
                with self._detect_infinite_loops(start):
                    call_outputs = wait() or self._model.run(calls)
            search.check_constant_outputs(call_outputs[0], outputs)
            verifications.append(self._compare_outputs(calls, expected, call_outputs))
            if probe is not None and len(verifications) == 1:
                for probe_feeds in probe.generate_feeds(feeds):
                    self._check_precision(probe, [probe_feeds])
        if (error_without_values := search.get_failure()) is not None:
            raise error_without_values from skip_reason if isinstance(skip_reason, Exception) else None
        return select_weakest_result(verifications) if verifications else check_model_loads(self._model, skip_reason)

    def _check_precision(self, probe: PrecisionProbe, calls: list[Feeds]) -> None:
        try:
            expected = self._compute_expected(calls)
        except (InvalidValues, ResourceLimitError):
            return  # the model bounds these inputs in a way that its dataflow does not show
        for xnnpack in (True, False):
            call_outputs = self._model.run(calls, xnnpack)
            for name, array in zip(self._reference.outputs, expected[0]):
                is_exact = name in probe.exact_outputs and name not in self._random_outputs
                if is_exact and not np.array_equal(call_outputs[0][name], array, equal_nan=True):
                    reason = "the model only moves this output's float64 values, and the converted model changes them"
                    raise create_verification_error(Origin(name, "output"), reason, NARROWING_HINT)
            name, mismatch = self._find_largest_difference(expected, call_outputs, skip_random=True)
            if mismatch.error <= self._tolerance and not self._random_outputs:
                return
        with self._fail_if_untraceable(name, mismatch, self._tolerance):
            (comparator,), (resynchronized_outputs,), (actual_outputs,) = self._run_comparators(
                calls, partial(PrecisionComparator, wide_nodes=probe.wide_nodes)
            )
        for (name, node), array in zip(self._reference.outputs.items(), resynchronized_outputs):
            comparator.compare_output(node, actual_outputs[name], array)

    @contextmanager
    def _fail_if_untraceable(self, name: str, mismatch: Difference, limit: float) -> Iterator[None]:
        try:
            yield
        except (ResourceLimitError, MemoryError) as error:
            if mismatch.error <= limit:
                raise
            reason = (
                f"{mismatch.description}, and tracing the mismatch failed: {create_unverified_result('', error).note}"
            )
            hint = "Convert with smaller --input-shape values, or compare on real data with --recorded IO.npz."
            raise create_verification_error(Origin(name, "output"), reason, hint) from error

    @contextmanager
    def _detect_infinite_loops(self, start: float) -> Iterator[None]:
        loop_timeout = _LOOP_TIMEOUT_FACTOR * max(time.monotonic() - start, 1)
        try:
            yield
        except VerificationTimeoutError:
            loop = next((node for node in self._model.graph.walk() if isinstance(node.op, While)), None)
            if loop is None or time.monotonic() - start < loop_timeout:
                raise
            raise create_verification_error(
                loop.origin, "a loop that terminates in the source does not terminate in LiteRT", INTERNAL_ERROR_HINT
            ) from None

    def _compare_outputs(self, calls: list[Feeds], expected: Outputs, call_outputs: InferenceOutputs) -> Verification:
        limit = QUANTIZED_NOISE if self._quantized else self._tolerance
        name, mismatch = self._find_largest_difference(expected, call_outputs, skip_random=True)
        is_close = mismatch.error <= limit and not self._random_outputs
        if is_close and not self._quantized:  # a quantized file must run with and without XNNPACK
            if mismatch.error > limit * _TYPICAL_ERROR_FRACTION or self._can_mask_error(expected[0], call_outputs[0]):
                with suppress(ResourceLimitError, MemoryError):
                    self._compare_per_tensor(calls if self._stateful else calls[:1])
            return Verification("verified", "source graph", mismatch.error)
        with self._fail_if_untraceable(name, mismatch, limit):
            builtin_outputs = self._model.run(calls, xnnpack=False)
        builtin_name, builtin = self._find_largest_difference(expected, builtin_outputs, skip_random=True)
        if is_close and builtin.error <= limit:
            return Verification("verified", "source graph", max(mismatch.error, builtin.error))
        is_continuous = not self._quantized and not any(op.discontinuous for op in self._ops)
        if mismatch.error > limit and builtin.error <= limit / 100 and is_continuous:
            raise create_verification_error(
                Origin(name, "output"), f"with XNNPACK, and only with it, {mismatch.description}", INTERNAL_ERROR_HINT
            )
        error, uncompared = builtin.error, False
        if builtin.error > limit or self._random_outputs:
            with self._fail_if_untraceable(builtin_name, builtin, limit):
                error, uncompared = self._compare_per_tensor(calls)
        if uncompared:
            names = format_names(self._random_outputs)
            return Verification("loaded", note=f"random draws inside a subgraph reach {names}; all other tensors match")
        cause = (
            "LiteRT's random draws were fed to the reference"
            if self._random_outputs
            else "this model amplifies rounding errors"
        )
        return Verification("verified", "source graph", error, f"{cause}, so it was compared step by step")

    def _can_mask_error(self, expected_outputs: list[HostArray], actual_outputs: Mapping[str | int, Any]) -> bool:
        """Return whether the outputs can match despite a wrong layer, as labels and saturated or tiny values can."""
        if not any(isinstance(op, WeightedOp | BatchMatMul) for op in self._ops):
            return False
        floats = [
            (actual_outputs[name], expected_array)
            for name, expected_array in zip(self._reference.outputs, expected_outputs)
            if expected_array.dtype in FLOATS
        ]
        return not floats or any(
            is_comparison_inconclusive(actual, expected_array, self._tolerance) for actual, expected_array in floats
        )

    def _find_largest_difference(
        self, expected: Outputs, call_outputs: InferenceOutputs, skip_random: bool = False
    ) -> tuple[str, Difference]:
        differences = [
            (
                name,
                compute_relative_noise(
                    dequantize_array(np, actual_outputs[name], node.type),
                    dequantize_array(np, expected_array, node.type),
                )
                if self._quantized and (node.type.quant or node.dtype in FLOATS)
                else compute_difference(actual_outputs[name], expected_array),
            )
            for expected_outputs, actual_outputs in zip(expected, call_outputs)
            for (name, node), expected_array in zip(self._reference.outputs.items(), expected_outputs)
            if not (skip_random and name in self._random_outputs)
        ]
        return max(differences, key=lambda pair: pair[1].error, default=("", Difference(0.0, "")))

    def _compare_per_tensor(self, calls: list[Feeds]) -> tuple[float, bool]:
        """Return the largest error, and whether random draws inside a subgraph left a tensor uncompared."""
        make_observer: Callable[..., PerTensorComparator] = PerTensorComparator
        if unstable := self._find_unstable_nodes():
            make_observer = partial(
                SubgraphComparator, graph=self._reference, unstable=unstable, check_subgraph=self._check_subgraph
            )
        comparators, resynchronized_outputs, call_outputs = self._run_comparators(calls, make_observer)
        uncompared = any(node in comparator.uncompared for comparator in comparators for node in self._reference)
        name, mismatch = self._find_largest_difference(resynchronized_outputs, call_outputs, skip_random=uncompared)
        if mismatch.error > self._tolerance:
            raise create_verification_error(
                Origin(name, "output"),
                f"the output differs from the reference: {mismatch.description}",
                INTERNAL_ERROR_HINT,
            )
        return max(mismatch.error, *(comparator.max_error for comparator in comparators)), uncompared and bool(
            self._random_outputs
        )

    def _run_comparators[T: PerTensorComparator](
        self, calls: list[Feeds], make_observer: Callable[..., T]
    ) -> tuple[list[T], Outputs, InferenceOutputs]:
        call_outputs = self._model.run(calls, xnnpack=False, tensors=[0, *self._counterparts.values()])
        comparators = [
            make_observer(self._counterparts, actual_outputs, self._tolerance, self._random_nodes)
            for actual_outputs in call_outputs
        ]
        interpreter, resynchronized_outputs = self._model.session.create_interpreter(), []
        try:
            for feeds, comparator in zip(calls, comparators):
                interpreter.observer = comparator.observe
                resynchronized_outputs.append(interpreter.run(self._reference, list(feeds.values())))
        except InvalidValues as error:
            raise create_verification_error(
                error.origin, f"the converted model's values are not valid here: {error.reason}", INTERNAL_ERROR_HINT
            ) from error
        return comparators, resynchronized_outputs, call_outputs

    def _find_unstable_nodes(self) -> set[Node]:
        """Return the nodes that depend on a quantized loop value, or on a nested discontinuous op whose operands have
        quantization noise. Both can amplify a rounding difference in every iteration.
        """
        if not self._quantized or not any(op.subgraphs for op in self._ops):
            return set()
        dataflow, nodes = Dataflow(self._reference), list(self._reference.walk())
        nested_nodes = [node for node in nodes if node not in self._reference.use_counts]
        noisy = dataflow.find_dependents(node for node in nested_nodes if any(x.type.quant for x in node.inputs))
        sources = [node for node in nested_nodes if node.op.discontinuous and node in noisy]
        sources += [node for node in nodes if node.type.quant and node.producer.op.subgraphs]
        return dataflow.find_dependents(sources).union(sources)

    def _check_subgraph(self, subgraph: Graph, calls: list[Feeds]) -> float | None:
        model = self._model.get_subgraph(subgraph)
        return None if model is None else ReferenceComparison(subgraph, model)._compare_per_tensor(calls)[0]

    @cached_property
    def _random_nodes(self) -> set[Node]:
        """The reference's nodes that depend on a draw, excluding draws that the passes eliminated."""
        draws = [node for node in self._reference.walk() if is_random_draw(node)]
        if not draws or not any(map(is_random_draw, self._model.graph.walk())):
            return set()
        live_draws = [node for node in draws if node in self._counterparts or node not in self._reference.use_counts]
        return Dataflow(self._reference).find_dependents(live_draws)

    @cached_property
    def _counterparts(self) -> dict[Node, int]:
        counterparts = {}
        for node in self._reference:
            final = self._replacements.get_final_node(node)
            if node.inputs and final.inputs and final in self._model.tensors and node.dtype is not RESULTS:
                counterparts[node] = self._model.tensors[final]
        return counterparts

    def _compute_expected(self, calls: list[Feeds], seed: int = 0) -> Outputs:
        observe = require_window_fits if any(isinstance(op, WINDOW_OPS) for op in self._ops) else None
        interpreter = self._model.session.create_interpreter(observe, seed)
        if not self._stateful:
            return [interpreter.run(self._reference, list(calls[0].values()))] * len(calls)
        return [interpreter.run(self._reference, list(feeds.values())) for feeds in calls]
