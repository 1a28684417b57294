"""Images spread over processes of one thread each, which suits small networks better than threads do."""

import gc
import multiprocessing
import signal
import sys
from collections.abc import Generator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from unet_star.tasks.certify.image import Certifier, Outcome

_certifier: Certifier  # of this worker process


def outcomes(
    certifier: Certifier, images: Sequence[np.ndarray], labels: Sequence[int]
) -> Generator[tuple[int, Outcome], None, None]:
    """Each image's index and outcome, as soon as it is known."""
    options = certifier.options
    processes = 1 if options.device == "cuda" else min(options.workers, len(images))
    if processes == 1:
        with threadpool_limits(1, "blas"):
            yield from enumerate(map(certifier.decide, images, labels))
        return
    alone = replace(certifier, options=replace(options, workers=1, device="cpu", memory=options.memory / processes))
    # A fork starts at once, and does not run the caller's script again.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(processes, context, _start, (alone,)) as pool:
        try:
            futures = {pool.submit(_decide, *case): i for i, case in enumerate(zip(images, labels, strict=True))}
            for future in as_completed(futures):
                yield futures[future], future.result()
        except BaseException:
            for worker in set(multiprocessing.active_children()) - others:
                worker.terminate()
            raise


def _start(certifier: Certifier) -> None:
    global _certifier
    _certifier = certifier
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the workers
    torch.set_num_threads(1)
    threadpool_limits(1)
    gc.freeze()  # or each full collection walks all of torch


def _decide(image: np.ndarray, label: int) -> Outcome:
    return _certifier.decide(image, label)
