"""The declaration of an option and its command-line metadata."""

from collections.abc import Callable, Sequence
from dataclasses import Field, field
from typing import Any, NamedTuple


class Flag(NamedTuple):
    help: str
    name: str | None = None  # defaults to the option's name with dashes
    metavar: str | None = None
    parse: Callable[[str], Any] = str  # raises ValueError with a message for the user
    choices: Sequence[str] = ()
    repeats: bool = False  # `parse` then returns a list or a dict, and the values of all occurrences are merged


def option[T](default: T, help: str, **flag: Any) -> T:
    """Declare an option field. A bool option becomes `--name`, or `--no-name` if `default` is True."""
    return field(default=default, metadata={"flag": Flag(help, **flag)})


def get_flag(option_field: Field[Any]) -> Flag:
    flag: Flag = option_field.metadata["flag"]
    return flag


def split_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]
