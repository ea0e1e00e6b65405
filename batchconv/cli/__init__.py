"""The command line. Each command is a module here with `configure(parser)` and `run(arguments) -> exit status`."""

import argparse
import atexit
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence
from contextlib import closing

from batchconv import __version__
from batchconv._utils.garbage_collection import disable_gc
from batchconv._utils.logs import Logger, log_to_stderr
from batchconv._utils.printing import sanitize_lines
from batchconv._utils.progress import report_progress_to
from batchconv.cli.progress import ProgressDisplay

DONE, FAILED, BAD_USAGE, WORSE_THAN_BASELINE, INTERRUPTED, OUTPUT_CLOSED = 0, 1, 2, 3, 130, 141

# Each command's module and summary. Only the chosen one is imported.
_COMMANDS = {
    "convert": ("convert", "convert one model to TFLite"),
    "run": ("run", "convert a directory or manifest of models, locally or on Ray"),
    "inspect": ("inspect", "describe a model, and what would block its conversion"),
    "compare": ("compare", "check whether a new .tflite is a safe replacement for an old one"),
    "tflite_convert": ("tflite_convert", "take the command line of TensorFlow's tflite_convert"),
    "toco": ("tflite_convert", "take the command line of TOCO"),
}

_logger = Logger(__name__)


def main(argv: Sequence[str] | None = None) -> int:
    atexit.register(gc.freeze)  # or else the interpreter searches every module for garbage on its way out
    command_line = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        "batchconv",
        description="Convert TensorFlow models to TFLite, with no TensorFlow.",
        epilog="`batchconv COMMAND --help` lists a command's options. Exit status: 0 done, 1 a model failed, "
        "2 bad usage or manifest, 3 worse than the baseline or no safe replacement, 130 interrupted.",
    )
    parser.add_argument("--version", action="version", version=f"batchconv {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module_name, summary) in _COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        if command_line[:1] == [name]:
            with disable_gc():
                module = importlib.import_module(f"{__name__}.{module_name}")
            module.configure(command)
    arguments = parser.parse_args(command_line)
    from batchconv.diagnostics import ConversionError

    if isinstance(sys.stdout, io.TextIOWrapper):  # cron's locale may be ASCII, and names are not
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with (
            log_to_stderr(getattr(arguments, "verbose", False)),
            closing(ProgressDisplay()) as display,
            report_progress_to(display.handle_event),
        ):
            status: int = module.run(arguments)
        print(end="", flush=True)
    except ConversionError as error:
        print(sanitize_lines(f"batchconv: {error}"), file=sys.stderr)
        return BAD_USAGE if all(problem.origin.op == "option" for problem in error.problems) else FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
    except OSError as error:  # the commands report their own files, so this is our output: `| head`, or a full log
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python would flush once more at exit
        if isinstance(error, BrokenPipeError):
            return OUTPUT_CLOSED
        print(sanitize_lines(f"batchconv: {error}"), file=sys.stderr)
        return BAD_USAGE
    except Exception:  # Python's own hook would print the traceback without redaction
        sys.excepthook = lambda _type, error, _traceback: _logger.log_exception("batchconv: internal error", error)
        raise
    return status
