"""`batchconv tflite_convert` and `batchconv toco`. Users mix the two tools' flags, so both take them all."""

import argparse
from dataclasses import fields
from typing import Any

from batchconv.cli import DONE
from batchconv.cli.convert import print_summary
from batchconv.cli.flags import add_option_flags, add_verbose_flag, get_explicit_options, wrap_parser
from batchconv.lite import flags
from batchconv.lite.command_line import create_converter
from batchconv.options import Options

_OLD = "old:"  # keeps these apart from our options of the same names
_OWN_OPTIONS = (
    "verify",
    "device",
    "target_runtime",
    "match",
    "keep_float",
    "overwrite",
    "accuracy_guard",
    "accuracy_floor",
)


def configure(parser: argparse.ArgumentParser) -> None:
    honoured = parser.add_argument_group("flags of tflite_convert and toco", argument_default=argparse.SUPPRESS)
    for name, flag in flags.SUPPORTED_FLAGS.items():
        _add(honoured, name, flag)
    for table, parse in ((flags.UNSUPPORTED_SWITCHES, flags.parse_boolean), (flags.UNSUPPORTED_VALUE_FLAGS, str)):
        for name in table:
            _add(honoured, name, flags.LegacyFlag(parse, argparse.SUPPRESS))
    add_verbose_flag(parser)
    add_option_flags(parser, excluded=[field.name for field in fields(Options) if field.name not in _OWN_OPTIONS])


def _add(group: Any, name: str, flag: flags.LegacyFlag) -> None:
    flag_names = [f"--{flag_name}" for flag_name in (name, *flag.aliases.split())]
    value = (
        {"nargs": "?", "const": True, "metavar": "true|false"}
        if flag.parse is flags.parse_boolean
        else {"metavar": "X"}
    )
    parse = wrap_parser(flag.parse)
    group.add_argument(
        *flag_names, dest=_OLD + name, type=parse, help=flag.help, required=name == "output_file", **value
    )


def run(arguments: argparse.Namespace) -> int:
    values = {name.removeprefix(_OLD): value for name, value in vars(arguments).items() if name.startswith(_OLD)}
    converter = create_converter(values)
    converter.batchconv_options = get_explicit_options(arguments)
    print_summary(converter.convert_to(values["output_file"]))
    return DONE
