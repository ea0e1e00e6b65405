"""Runs a Ray cluster of three nodes, one with a declared GPU, until its input closes. A line removes a node.

It must be started under `loopback_settings`.
"""

import json
import os
import sys

from ray.cluster_utils import Cluster


def main(dashboard_port):
    assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    responses = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    cluster = Cluster()

    def add_node(name, **resources):
        # With a shared directory, each node would delete and re-extract the code of the running driver.
        node_options = {"runtime_env_dir_name": f"{name}/runtime_resources", "dashboard_agent_listen_port": 0}
        return cluster.add_node(num_cpus=1, object_store_memory=80 << 20, **node_options, **resources)

    try:
        add_node("head", num_gpus=0, dashboard_port=dashboard_port)
        gpu_node = add_node("gpu", num_gpus=1)
        removable = add_node("removable", num_gpus=0)
        print(json.dumps({"address": cluster.address, "gpu_node": gpu_node.node_id}), file=responses)
        for _ in sys.stdin:
            cluster.remove_node(removable, allow_graceful=False)
            print("removed", file=responses)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main(int(sys.argv[1]))
