"""Images spread over processes of one thread each, which suits small networks better than threads do."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from unet_star.execution.pool import one_by_one
from unet_star.execution.processes import Processes
from unet_star.tasks.classification.image import Certifier, Outcome


def outcomes(
    certifier: Certifier, images: Sequence[np.ndarray], labels: Sequence[int]
) -> Generator[tuple[int, Outcome], None, None]:
    """Each image's index and outcome, as soon as it is known. A process that dies leaves its image unknown."""
    options = certifier.options
    processes = 1 if options.device == "cuda" else min(options.workers, len(images))
    if processes == 1:
        with threadpool_limits(1, "blas"):
            yield from enumerate(map(certifier.decide, images, labels))
        return
    alone = replace(certifier, options=replace(options, workers=1, device="cpu", memory=options.memory / processes))
    cases = one_by_one(zip(range(len(images)), images, labels, strict=True))
    with closing(Processes(alone.options, processes).each(_decide, alone, cases)) as finished:
        for (index, _, _), outcome in finished:
            yield index, outcome or Outcome("unknown")


def _decide(certifier: Certifier, case: tuple[int, np.ndarray, int]) -> Outcome:
    return certifier.decide(*case[1:])
