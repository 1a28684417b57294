"""Making draws, on threads here or on Ray. They are handed over in order, so that a slow one cannot be left out."""

from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from itertools import takewhile

from onnxruntime import RunOptions
from threadpoolctl import threadpool_limits

from unet_star.clock import Clock
from unet_star.options import Device, Options, Resources
from unet_star.results.sample import Draw
from unet_star.tasks.segmentation.assessment.experiment import Experiment

RAY_JOB = 2**19  # voxels of the draws in one job: enough to hide Ray's milliseconds
RAY_AHEAD = 2**27  # voxels of the draws that may run ahead of the one that is waited for


def draws(experiment: Experiment, indices: range, clock: Clock) -> Generator[Draw, None, None]:
    """Run and yield the draws with these indices in order, for as long as there is time."""
    options = experiment.study.options
    if _runs_users_code(experiment) and (options.ray or experiment.study.model.is_users_code):
        yield from (experiment.draw(index) for index in takewhile(lambda _: clock.left > 0, indices))
    elif options.ray:
        yield from _on_ray(experiment, indices, options, clock)
    else:
        # Correlated noise is a matrix product. A lone draw may use all cores.
        with threadpool_limits(1) if at_once(experiment) > 1 or options.workers == 1 else nullcontext():
            yield from _on_threads(experiment, indices, clock)


def at_once(experiment: Experiment) -> int:
    """How many draws run at the same time."""
    return max(min(experiment.study.options.workers, experiment.cost.most_at_once), 1)


def _runs_users_code(experiment: Experiment) -> bool:
    """Whether the model or a perturbation is the user's own code.

    Such code stays in this process. A model also stays in this thread, whose settings it may depend on.
    """
    return experiment.study.model.is_users_code or experiment.perturbation.is_users_code


def _on_threads(experiment: Experiment, indices: range, clock: Clock) -> Generator[Draw, None, None]:
    """Run draws on threads, and yield them in order. onnxruntime and NumPy release the GIL, and threads share the
    weights."""
    switch = RunOptions()
    count = at_once(experiment)
    waiting = deque[Future[Draw]]()
    rest = iter(indices)
    threads = ThreadPoolExecutor(count)
    try:
        while clock.left > 0:
            while len(waiting) < 2 * count and (index := next(rest, None)) is not None:
                waiting.append(threads.submit(experiment.draw, index, switch))
            if not (waiting and wait([waiting[0]], min(max(clock.left, 0), 1e6)).done):
                return
            yield waiting.popleft().result()
    finally:
        switch.terminate = True
        threads.shutdown(cancel_futures=True)


def _on_ray(experiment: Experiment, indices: range, options: Options, clock: Clock) -> Generator[Draw, None, None]:
    from unet_star.execution.opening import pool_for

    voxels = experiment.study.subject.image.size
    size = min(max(RAY_JOB // voxels, 1), 16)
    ahead = max(RAY_AHEAD // voxels, 4 * options.workers)
    taken = indices.start
    due = indices.start
    early = dict[int, list[Draw]]()

    def take() -> range | None:
        nonlocal taken
        if taken == indices.stop or taken - due > ahead or clock.left <= 0:
            return None
        start = taken
        taken = min(taken + size, indices.stop)
        return range(start, taken)

    with pool_for(_on_cluster(experiment)) as pool, closing(pool.each(_job, experiment, take, clock)) as ended:
        for job, answer in ended:
            early[job.start] = _job(experiment, job) if answer is None else answer  # its worker died
            while due in early:
                yield from (batch := early.pop(due))
                due += len(batch)


def connected(experiment: Experiment) -> AbstractContextManager[object]:
    """A context that keeps Ray connected, if the draws use it. Pools are imported only then, since they import
    torch."""
    if not experiment.study.options.ray or _runs_users_code(experiment):
        return nullcontext()
    from unet_star.execution.opening import pool_for

    return pool_for(_on_cluster(experiment))


def _on_cluster(experiment: Experiment) -> Resources:
    """The resources for Ray's jobs, which ask for a GPU only if the clean segmentation came from one."""
    device: Device = "cuda" if experiment.study.segmenter.device == "cuda" else "cpu"
    return replace(experiment.study.options.resources, workers=at_once(experiment), device=device)


def _job(experiment: Experiment, indices: range) -> list[Draw]:
    with threadpool_limits(1):
        return [experiment.draw(index) for index in indices]
