"""Logging through the standard `logging` module, which is imported only when a record can reach a handler."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from batchconv._utils.printing import sanitize_lines

_DEBUG, _ERROR = 10, 40


class Logger:
    """A proxy for `logging.getLogger(name)` that redacts credentials and escapes control characters."""

    def __init__(self, name: str) -> None:
        self._name = name

    def is_debug_enabled(self) -> bool:
        # No program can have enabled the level without importing `logging`.
        return "logging" in sys.modules and sys.modules["logging"].getLogger(self._name).isEnabledFor(_DEBUG)

    def debug(self, message: str, *arguments: object) -> None:
        if self.is_debug_enabled():
            self._emit_record(_DEBUG, message % arguments if arguments else message)

    @contextmanager
    def log_duration(self, description: str) -> Iterator[None]:
        """Log the duration of the block at debug level, also if it raises."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.debug("%s: %.1f ms", description, 1000 * (time.perf_counter() - start))

    def log_exception(self, message: str, error: BaseException) -> None:
        """Log an error with its traceback, as text: a handler would format `exc_info` without redaction."""
        import traceback

        self._emit_record(_ERROR, f"{message}\n{''.join(traceback.format_exception(error)).rstrip()}")

    def _emit_record(self, level: int, text: str) -> None:
        import logging

        logging.getLogger(self._name).log(level, sanitize_lines(text), stacklevel=3)


class _CurrentStderr:
    """Looks up `sys.stderr` for each write, since a progress bar replaces it."""

    def write(self, text: str) -> None:
        print(text, end="", file=sys.stderr, flush=True)


@contextmanager
def log_to_stderr(verbose: bool) -> Iterator[None]:
    """Print debug records too if `verbose`. Only a program's entry point may call this; library code must not."""
    if not verbose:  # `logging.lastResort` prints errors
        yield
        return
    import logging

    logger, handler = logging.getLogger("batchconv"), logging.StreamHandler(_CurrentStderr())
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(_DEBUG)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
