"""Start or join a Ray cluster, and divide its resources among workers."""

import logging
import os
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from unittest import mock

from evenhand.errors import InputError, get_first_line

_CPUS_PER_WORKER = 8


class Allocation(NamedTuple):
    """The number of workers, and the resources of one worker."""

    worker_count: int
    cpu_count: int
    gpu_count: int


def allocate_resources(nodes: Sequence[Mapping[str, float]], worker_count: int | None, uses_gpus: bool) -> Allocation:
    """Give each worker an equal share of the GPUs of `nodes`, or else of their CPUs. No worker spans two nodes."""
    nodes = [node for node in nodes if node.get("CPU")]
    if not nodes:
        raise InputError("This Ray cluster has no node with CPUs. Start one, then repeat the command.")
    uses_gpus = uses_gpus and any(node.get("GPU") for node in nodes)
    resource_name = "GPU" if uses_gpus else "CPU"
    nodes = [node for node in nodes if node.get(resource_name)]
    unit_counts = [int(node[resource_name]) for node in nodes]
    total_units = sum(unit_counts)
    default_count = total_units if uses_gpus else max(2, len(nodes), total_units // _CPUS_PER_WORKER)
    worker_count = min(total_units, worker_count or default_count)
    units_per_worker = next(
        size
        for size in range(total_units // worker_count, 0, -1)
        if sum(unit_count // size for unit_count in unit_counts) >= worker_count
    )
    cpu_count = min(int(node["CPU"]) * units_per_worker // int(node[resource_name]) for node in nodes)
    return Allocation(worker_count, max(1, cpu_count), units_per_worker if uses_gpus else 0)


def connect_to_ray(address: str) -> None:
    """Join the cluster at `address`, or start one for `local`. An existing connection is reused."""
    try:
        import ray
    except ImportError:
        requirement = "Python 3.14, since Ray has no build for later versions, and " * (sys.version_info >= (3, 15))
        raise InputError(
            f"`ray` needs {requirement}the ray extra. Install evenhand with it, as in pip install '.[ray]'."
        ) from None
    if ray.is_initialized():
        return
    if address != "local":
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise InputError(f"Cannot join Ray at {address}: {get_first_line(error)}") from None
        return
    # Ray's default token authentication rejects other users, but does not limit where Ray listens or connects.
    # The two patches of private names have no public equivalent in Ray 2.61.
    with (
        mock.patch.dict(os.environ, {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}),
        # The first variable binds Ray to loopback, but is read on import, and the caller may have imported Ray.
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # The API server queries cloud metadata services, even without the dashboard and usage statistics.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init(
            "local",
            include_dashboard=False,
            resources={"TPU": 0},  # Detecting a TPU also queries a metadata service.
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
