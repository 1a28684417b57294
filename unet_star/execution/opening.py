"""Opening a pool: this process, or a Ray cluster if the resources name one."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from unet_star.execution.pool import Pool
from unet_star.execution.ray_pool import ray_pool
from unet_star.execution.torch_settings import torch_settings
from unet_star.options import Resources


@contextmanager
def pool_for(resources: Resources) -> Iterator[Pool]:
    """Yield the pool that the resources name, this process or Ray, with torch set up for them.

    Ray starts here if the resources name it, unless the caller is connected to it already.
    """
    with torch_settings(resources):
        if not resources.ray:
            yield Pool(resources)
            return
        with ray_pool(resources) as pool:
            yield pool


def staying_connected(resources: Resources) -> AbstractContextManager[object]:
    """Keep Ray connected in this block, if the resources name it.

    A task that searches many times then starts Ray once, and before its own clock.
    """
    return pool_for(resources) if resources.ray else nullcontext()
