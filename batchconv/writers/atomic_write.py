"""Atomic file replacement, so that a failed conversion leaves an existing output unchanged."""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def write_atomically(output: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `output` if the block ends without an exception.

    The new file gets the permission bits of the file that it replaces, and its owner and group where permitted.
    """
    output.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = output.with_name(f".{output.name[:100]}.{os.urandom(6).hex()}.partial")
    replaced = output.stat() if output.is_file() else None
    try:
        if replaced:
            temporary_path.touch(0o600)  # a private model must not be readable while it is written
        yield temporary_path
        if replaced:
            _copy_permissions(replaced, temporary_path)
        temporary_path.replace(output)
    finally:
        temporary_path.unlink(missing_ok=True)


def _copy_permissions(status: os.stat_result, path: Path) -> None:
    if sys.platform != "win32":
        with suppress(OSError):  # a member may set the group, but only root the owner
            os.chown(path, -1, status.st_gid)
            os.chown(path, status.st_uid, -1)
    with suppress(OSError):  # FAT and some network mounts have one fixed mode
        path.chmod(stat.S_IMODE(status.st_mode) & 0o777)
