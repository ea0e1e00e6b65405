"""Every conversion option, declared once. The API, the command line and manifests are all derived from `Options`."""

from dataclasses import fields
from typing import Any

from batchconv.diagnostics import ConversionError, DiagnosticError, Origin, Problem, suggest_close_match
from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.options.application import ApplicationOptions
from batchconv.options.execution import ExecutionOptions
from batchconv.options.field import get_flag
from batchconv.options.operators import OperatorOptions
from batchconv.options.quantization import QuantizationOptions
from batchconv.options.source import SourceOptions
from batchconv.options.target import TargetOptions
from batchconv.options.validation import normalize_value


@fast_dataclass(kw_only=True)
class Options(ExecutionOptions, ApplicationOptions, TargetOptions, OperatorOptions, QuantizationOptions, SourceOptions):
    def __post_init__(self) -> None:
        problems = []
        for field in fields(self):
            value, choices = getattr(self, field.name), get_flag(field).choices
            if value is field.default:
                continue
            origin = Origin(field.name, "option")
            try:
                value = vars(self)[field.name] = normalize_value(value, field.type, field.name)
            except DiagnosticError as error:
                problems.append(error.to_problem(origin))
                continue
            if choices and value not in choices:
                problems.append(
                    Problem(origin, f"{value!r} is not a valid choice", suggest_close_match(value, choices))
                )
        if self.recorded is not None and self.verify is False:
            problems.append(Problem(Origin("recorded", "option"), "recorded requires verification, but verify=False"))
        if problems:
            raise ConversionError(problems)

    def has_overrides(self, group: type) -> bool:
        """Return whether any option of the base class `group` differs from its default."""
        values = [(getattr(self, field.name), field.default) for field in fields(group)]
        return any(value is not default and (default is None or value != default) for value, default in values)

    @classmethod
    def from_keywords(cls, **values: Any) -> "Options":
        valid_names = [field.name for field in fields(cls)]
        for name in values:
            if name not in valid_names:
                raise TypeError(f"there is no option {name!r}. {suggest_close_match(name, valid_names)}")
        return cls(**values)
