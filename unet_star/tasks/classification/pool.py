"""Images spread over processes of one thread each, which suits small networks better than threads do."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from unet_star.execution.budget import free_bytes
from unet_star.execution.pool import Journalled, Pool, one_by_one
from unet_star.execution.processes import Processes
from unet_star.options import LEAST_SHARE
from unet_star.tasks.classification.image import Certifier, ImageOutcome


def outcomes(
    certifier: Certifier, images: Sequence[np.ndarray], labels: Sequence[int]
) -> Generator[tuple[int, ImageOutcome], None, None]:
    """Each image's index and outcome, as soon as it is known. A process that dies leaves its image unknown."""
    resources = certifier.options.resources
    room = free_bytes(resources) / 1e9
    count = 1 if resources.device == "cuda" else min(resources.workers, len(images), int(room / LEAST_SHARE))
    pool: Pool = Journalled(resources)
    if count > 1:
        pool = Processes(resources.for_worker(room / count), count)
        certifier = replace(certifier, options=certifier.options.using(pool.resources))
    cases = one_by_one(zip(range(len(images)), images, labels, strict=True))
    with threadpool_limits(1, "blas"), closing(pool.each(_decide, certifier, cases)) as finished:
        for (index, _, _), outcome in finished:
            yield index, outcome or ImageOutcome("unknown")


def _decide(certifier: Certifier, case: tuple[int, np.ndarray, int]) -> ImageOutcome:
    return certifier.decide(*case[1:])
