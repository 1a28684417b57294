"""Starting or joining the Ray cluster that `--ray` names."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from urllib.parse import urlsplit

from unet_star.errors import InputError, one_line
from unet_star.options import Resources

_PATIENCE = 5  # seconds; Ray itself would retry an unreachable address for minutes


@contextmanager
def ray_cluster(resources: Resources) -> Iterator[Any]:
    """Yield the `ray` module, connected to the cluster that `resources.ray` names, or to a new local one.

    A connection that the caller made is used as it is, and stays open.
    """
    try:
        import ray
    except ImportError as error:
        raise InputError('--ray needs Ray: install unet-star with its "ray" extra') from error
    if ray.is_initialized():
        yield ray
        return
    address = resources.ray or "local"
    own: dict[str, Any] = {"num_cpus": resources.workers, "include_dashboard": False} if address == "local" else {}
    try:
        if address not in ("local", "auto"):
            head = urlsplit(address if "://" in address else f"//{address}")
            if not (head.hostname and head.port):
                raise ValueError("an address is HOST:PORT, auto or local")
            socket.create_connection((head.hostname, head.port), _PATIENCE).close()
        with on_loopback() if own else nullcontext():
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **own)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Ray cluster at {address}: {one_line(error)}") from error
    try:
        yield ray
    finally:
        ray.shutdown()


@contextmanager
def on_loopback() -> Iterator[None]:
    """Ray nodes that start in this block listen on loopback. Only on a TPU host does one contact another address.

    Ray has no public setting that leaves out its API server, which asks the clouds' metadata addresses where it runs
    even when the dashboard and usage statistics are off. Nor does it read the setting for loopback again once it is
    imported. So two private names are overridden, and pyproject.toml bounds Ray's version. If either name is gone, this
    raises before any node starts.
    """
    from ray._private import node, ray_constants

    environment = dict(os.environ)
    allows_other_hosts = ray_constants.ENABLE_RAY_CLUSTER
    start_api_server = node.Node.start_api_server
    try:
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        ray_constants.ENABLE_RAY_CLUSTER = False
        node.Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
        yield
    finally:
        node.Node.start_api_server = start_api_server  # type: ignore[method-assign]
        ray_constants.ENABLE_RAY_CLUSTER = allows_other_hosts
        os.environ.clear()
        os.environ.update(environment)
