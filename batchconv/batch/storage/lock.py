"""The exclusive lock on an output directory. A second run waits, and a killed run's lock expires."""

import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from batchconv.batch import storage
from batchconv.batch.errors import RunError

LEASE_SECONDS = 30.0
_RENEWALS_PER_LEASE = 6
_RELEASED = b"released"

LockCheck = Callable[[], None]  # raises `RunError` if the lock was lost


def lock_directory(directory: str, on_wait: Callable[[], None]) -> AbstractContextManager[LockCheck]:
    return (
        _Lease(f"{directory}/leases").acquire(on_wait)
        if storage.is_remote(directory)
        else _lock_file(directory, on_wait)
    )


@contextmanager
def _lock_file(directory: str, on_wait: Callable[[], None]) -> Iterator[LockCheck]:
    os.makedirs(directory, exist_ok=True)
    with open(f"{directory}/lock", "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(file, fcntl.LOCK_EX)
        yield lambda: None


class _Lease:
    """A lock for object stores. The creator of the highest numbered file holds it while it rewrites that file.

    A waiter measures the time since the last heartbeat on its own clock, so clock skew has no effect.
    """

    def __init__(self, directory: str) -> None:
        self._directory, self._generation = directory, 0
        self._stop_renewing, self._is_lost = threading.Event(), False

    @contextmanager
    def acquire(self, on_wait: Callable[[], None]) -> Iterator[LockCheck]:
        self._wait_and_claim(on_wait)
        renewer = threading.Thread(target=self._renew, daemon=True)
        renewer.start()
        try:
            yield self._check_ownership
        finally:
            self._stop_renewing.set()
            renewer.join()
            with suppress(OSError):  # the lease then expires
                storage.write_file(f"{self._directory}/{self._generation}", [_RELEASED])

    def _list_generations(self) -> list[int]:
        return sorted(int(name) for name in storage.Catalog().list_children(self._directory) if name.isdecimal())

    def _wait_and_claim(self, on_wait: Callable[[], None]) -> None:
        last_heartbeat, last_change_time = None, 0.0
        while True:
            generations = self._list_generations()
            try:
                content = storage.read_file(f"{self._directory}/{generations[-1]}") if generations else _RELEASED
            except FileNotFoundError:
                continue
            if content == _RELEASED or (
                content == last_heartbeat and time.monotonic() - last_change_time > LEASE_SECONDS
            ):
                self._generation = max(generations, default=0) + 1
                if (
                    storage.create_file(f"{self._directory}/{self._generation}", _create_heartbeat())
                    and self._list_generations()[-1] == self._generation
                ):
                    for generation in generations:
                        storage.remove_file(f"{self._directory}/{generation}")
                    return
                continue
            if last_heartbeat is None:
                on_wait()
            if content != last_heartbeat:
                last_heartbeat, last_change_time = content, time.monotonic()
            time.sleep(LEASE_SECONDS / 30)

    def _renew(self) -> None:
        while not self._is_lost and not self._stop_renewing.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
            with suppress(OSError):  # the next renewal may succeed
                storage.write_file(f"{self._directory}/{self._generation}", [_create_heartbeat()])
                self._is_lost = self._list_generations()[-1] != self._generation

    def _check_ownership(self) -> None:
        if self._is_lost:
            raise RunError(f"another run took over the lease in {self._directory} after this run failed to renew it")


def _create_heartbeat() -> bytes:
    return os.urandom(12).hex().encode()
