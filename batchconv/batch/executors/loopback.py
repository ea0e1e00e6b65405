"""The environment in which a private Ray listens on loopback only and makes no external requests."""

import os
import secrets
import site
from pathlib import Path

_REAL_HOME = "BATCHCONV_REAL_HOME"


def create_loopback_environment(home: Path) -> dict[str, str]:
    """Return the variables to set before Ray is imported. `home` is an empty directory that outlives Ray."""
    # Unless this file exists, Ray's head queries cloud metadata services, regardless of the opt-outs.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        _REAL_HOME: os.environ.get(_REAL_HOME) or str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, it makes the node's address 127.0.0.1
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",  # otherwise the opt-out itself is reported
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


def restore_home() -> None:
    """Restore HOME, for processes that need the user's storage credentials and kernel cache."""
    if _REAL_HOME in os.environ:
        os.environ["HOME"] = os.environ[_REAL_HOME]
