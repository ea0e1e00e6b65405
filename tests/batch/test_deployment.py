import inspect
import re
import tomllib

import ray
import yaml
from ray._common.usage import usage_lib
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.runtime_env import RuntimeEnv

from batchconv.batch.executors.loopback import create_loopback_environment
from tests.batch.support import ROOT

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def has_cupy_extra(requirement):
    extras = re.search(r"batchconv\[(.*)\]", requirement)[1].split(",")
    return any([needed.startswith("cupy") for extra in extras for needed in EXTRAS[extra]])


def test_the_cluster_file_matches_the_ray_schema():
    config = yaml.safe_load((ROOT / "ray_cluster.yaml").read_text())
    validate_config(prepare_config(config))
    assert ["GPU" in kind["resources"] for kind in config["available_node_types"].values()] == [False, False, True]
    assert has_cupy_extra(config["setup_commands"][0])
    assert ":{}.{}.".format(*ray.__version__.split(".")) in config["docker"]["image"]
    assert "-py{}{}-".format(*(ROOT / ".python-version").read_text().strip().split(".")) in config["docker"]["image"]


def test_the_runtime_environment_installs_the_checkout_with_cupy():
    runtime_environment = RuntimeEnv(**yaml.safe_load((ROOT / "jobs/runtime_env.yaml").read_text()))
    (requirement,) = runtime_environment.pip_config()["packages"]
    assert has_cupy_extra(requirement)
    assert ray._private.ray_constants.RAY_RUNTIME_ENV_CREATE_WORKING_DIR_ENV_VAR in requirement


def test_the_bootstrap_file_disables_cloud_metadata_requests(tmp_path):
    """Inspects Ray's source instead of running it, which would send the metadata requests if Ray had changed."""
    create_loopback_environment(tmp_path)
    (file,) = tmp_path.iterdir()
    from ray.dashboard.modules.usage_stats import usage_stats_head

    assert f"~/{file.name}" in inspect.getsource(usage_stats_head)
    _, _, without_the_file = inspect.getsource(usage_lib.get_cluster_config_to_report).partition("FileNotFoundError")
    assert "cloud_provider" in without_the_file
