"""The flags of `Options`, derived from its fields."""

import argparse
from collections.abc import Callable, Container
from dataclasses import fields
from typing import Any

from batchconv.options import Options
from batchconv.options.field import get_flag


def add_option_flags(parser: argparse.ArgumentParser, excluded: Container[str] = ()) -> None:
    group = parser.add_argument_group("conversion options", argument_default=argparse.SUPPRESS)
    for field in fields(Options):
        if field.name in excluded:
            continue
        flag = get_flag(field)
        name = flag.name or field.name.replace("_", "-")
        if isinstance(field.default, bool):
            flag_name = f"--no-{name}" if field.default else f"--{name}"
            group.add_argument(
                flag_name, dest=field.name, action="store_const", const=not field.default, help=flag.help
            )
        else:
            group.add_argument(
                f"--{name}",
                dest=field.name,
                action="append" if flag.repeats else "store",
                type=wrap_parser(flag.parse),
                choices=flag.choices or None,
                metavar=flag.metavar,
                help=flag.help + (f" (default: {field.default})" if field.default else ""),
            )


def add_verbose_flag(parser: argparse.ArgumentParser, help_text: str = "log each pass and its duration") -> None:
    parser.add_argument("--verbose", action="store_true", help=help_text)


def get_explicit_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the options that were set on the command line."""
    values = {}
    for field in fields(Options):
        if hasattr(arguments, field.name):
            value = getattr(arguments, field.name)
            if get_flag(field).repeats and isinstance(value[0], dict):
                value = {key: item for part in value for key, item in part.items()}
            elif get_flag(field).repeats:
                value = [item for part in value for item in part]
            values[field.name] = value
    return values


def wrap_parser(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def parse_argument(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return parse_argument
