"""The signal handling of `batchconv run`."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from batchconv._utils.progress import ProgressCallback, ProgressEvent, TasksCompleted, TasksEnded, TasksStarted


@contextmanager
def defer_interrupts(on_progress: ProgressCallback) -> Iterator[ProgressCallback]:
    """Yield a wrapper of `on_progress`, and treat SIGTERM (`ray job stop`) like Ctrl-C meanwhile.

    While tasks run, both signals are deferred to the next event, so that no result is lost before it is cached.
    """
    stop_requested = threading.Event()

    def handle_event(event: ProgressEvent) -> None:
        on_progress(event)
        match event:
            case TasksStarted():  # not earlier: `ray.init` installs a SIGTERM handler of its own
                task_scope.enter_context(
                    _handle_signals([signal.SIGINT, signal.SIGTERM], lambda *_: stop_requested.set())
                )
            case TasksCompleted() if stop_requested.is_set():
                raise KeyboardInterrupt
            case TasksEnded():
                task_scope.close()

    with _handle_signals([signal.SIGTERM], signal.default_int_handler), ExitStack() as task_scope:
        yield handle_event


@contextmanager
def _handle_signals(signals: Sequence[signal.Signals], handler: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in signals:
                stack.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
        yield
