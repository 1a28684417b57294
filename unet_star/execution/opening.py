"""Opening the pool that the options ask for."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from unet_star.execution.pool import Pool
from unet_star.execution.ray_pool import ray_pool
from unet_star.execution.torch_settings import torch_settings
from unet_star.options import Options


@contextmanager
def pool_for(options: Options) -> Iterator[Pool]:
    """Yield the pool that the options ask for, this process or Ray, with torch set up for them.

    Ray starts here if the options name it, unless the caller is connected to it already.
    """
    with torch_settings(options) as options:
        if not options.ray:
            yield Pool(options)
            return
        with ray_pool(options) as pool:
            yield pool


def staying_connected(options: Options) -> AbstractContextManager[object]:
    """Keep Ray connected in this block, if the options name it.

    A task that searches many times then starts Ray once, and before its own clock.
    """
    return pool_for(options) if options.ray else nullcontext()
