"""Running and extending an ordered list of whole-model passes."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from batchconv._utils.logs import Logger
from batchconv.ir import Model

_logger = Logger(__name__)


class ModelPass[State](NamedTuple):
    """`run` returns the transformed model, returns its argument unchanged, or raises `ConversionError`."""

    run: Callable[[Model, State], Model]
    is_enabled: Callable[[Model, State], bool] | None = None  # None enables the pass for every model
    dump_name: str | None = None  # the name under which the result is dumped; None for no dump


class PassInsertion[State](NamedTuple):
    """A pass that a target adds to the pipeline, immediately before the pass whose `run` is `before`."""

    model_pass: ModelPass[State]
    before: Callable[[Model, State], Model]


def insert_passes[State](
    passes: Sequence[ModelPass[State]], insertions: Iterable[PassInsertion[State]]
) -> list[ModelPass[State]]:
    """Return `passes` with `insertions` applied in order. Raises `ValueError` if a `before` is not among them."""
    extended = list(passes)
    for model_pass, before in insertions:
        extended.insert([each.run for each in extended].index(before), model_pass)
    return extended


def run_passes[State](
    passes: Iterable[ModelPass[State]], model: Model, state: State, dump_model: Callable[[str, Model], None]
) -> Model:
    """Run each enabled pass on the result of the previous one, and return the last result."""
    for run, is_enabled, dump_name in passes:
        if is_enabled is None or is_enabled(model, state):
            with _logger.log_duration(f"pass {getattr(run, '__name__', run)}"):
                model = run(model, state)
            if dump_name is not None:
                dump_model(dump_name, model)
    return model
