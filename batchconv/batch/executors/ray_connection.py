"""Connect to a Ray cluster, or start a private one."""

import logging
import os
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from batchconv.batch.errors import RunError
from batchconv.batch.executors.loopback import create_loopback_environment, restore_home

_CONNECT_TIMEOUT_SECONDS = 10


@contextmanager
def connect_ray(address: str, jobs: int | None) -> Iterator[None]:
    """Connect to `address` for the block, which may then import Ray. An existing connection is used and kept."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    with ExitStack() as stack:
        if address == "local":
            stack.enter_context(_enter_loopback_environment())
        else:
            _check_address(address)
        import ray

        stack.callback(ray.shutdown)
        local_options: dict[str, Any] = {"include_dashboard": False, "num_cpus": jobs} if address == "local" else {}
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **local_options)
        except Exception as error:  # the type varies: authentication, version mismatch, missing cluster
            raise RunError(f"cannot use Ray at {address!r}: {error}") from error
        restore_home()
        yield


@contextmanager
def _enter_loopback_environment() -> Iterator[None]:
    if "ray" in sys.modules and sys.modules["ray"]._private.ray_constants.ENABLE_RAY_CLUSTER:
        raise RunError("Ray is already imported, so it cannot be restricted to loopback. Call ray.init() yourself.")
    original_environment = dict(os.environ)
    with tempfile.TemporaryDirectory(prefix="batchconv-ray-") as home:
        os.environ.update(create_loopback_environment(Path(home)))
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(original_environment)


def _check_address(address: str) -> None:
    """Raise `RunError` if `address` is malformed or unreachable. Ray would retry it for many minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal():
        raise RunError(
            f"{address!r} is not a supported Ray address: expected HOST:PORT of the head, auto or local. "
            "From outside a cluster, use `ray job submit`."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise RunError(f"cannot connect to a Ray cluster at {address}: {error}") from error
