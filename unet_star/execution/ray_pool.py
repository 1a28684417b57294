"""Jobs as Ray tasks."""

import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from unet_star.clock import Clock
from unet_star.errors import InputError
from unet_star.execution import budget
from unet_star.execution.pool import GRACE, Answer, Common, Job, Pool
from unet_star.execution.ray_cluster import ray_cluster
from unet_star.execution.torch_settings import torch_settings
from unet_star.options import LEAST_SHARE, Resources

RAY_BYTES = 0.4e9  # the memory of a local cluster's own processes
WARM_UP = 60.0  # the most seconds to wait for workers to start, since a shared cluster may have no core free


class RayPool(Pool):
    """A pool that runs each job as a Ray task. Ray places it, and runs it again if its worker or its node dies."""

    is_here = False

    def __init__(self, ray: Any, resources: Resources) -> None:
        self.ray = ray
        self.resource = "GPU" if resources.device == "cuda" else "CPU"
        is_local = resources.ray == "local"
        room = (budget.free_bytes(resources) - RAY_BYTES) / 1e9
        self.most = max(int(room / LEAST_SHARE), 1) if is_local else sys.maxsize
        if not self._slots():
            raise InputError(f"the Ray cluster has no {self.resource}; see --device")
        memory = min(max(room / self._slots(), LEAST_SHARE), resources.memory) if is_local else resources.memory
        super().__init__(resources.for_worker(memory))
        self.task = ray.remote(num_cpus=1, num_gpus=int(self.resource == "GPU"), max_calls=0)(_serve)
        self.stored: dict[Any, Any] = {}

    def _slots(self) -> int:
        """How many jobs can run at once on the cluster as it is now."""
        return min(int(self.ray.cluster_resources().get(self.resource, 0)), self.most)

    def warm_up(self) -> None:
        """Have the workers import torch, which takes seconds."""
        tasks = [self.task.remote(Clock.check, [self.ray.put(Clock())], self.resources) for _ in range(self._slots())]
        self.ray.wait(tasks, num_returns=len(tasks), timeout=WARM_UP)

    def each(
        self,
        work: Callable[[Common, Job], Answer],
        common: Common,
        take: Callable[[], Job | None],
        clock: Clock | None = None,
    ) -> Generator[tuple[Job, Answer | None], None, None]:
        ray = self.ray
        running: dict[Any, Job] = {}
        clock = clock or Clock()
        if common not in self.stored:
            self.stored[common] = ray.put(common)
        slots = self._slots()
        freed = None
        try:
            while clock.left + GRACE > 0:
                while len(running) < max(slots, 1) and (job := take()) is not None:
                    running[self._preferring(freed).remote(work, [self.stored[common]], self.resources, job)] = job
                    freed = None
                if not running:
                    return
                slots = self._slots()  # nodes come and go; asked now, while no worker waits
                for done in ray.wait(list(running), timeout=min(max(clock.left + GRACE, 0), GRACE))[0]:
                    answer, freed = self._answer(done) or (None, None)
                    yield running.pop(done), answer
        finally:
            # Ctrl-C tends to surface just as a task ends, and Ray can abort this process if that task is cancelled.
            for task in running:
                if not ray.wait([task], timeout=0)[0]:
                    ray.cancel(task, force=True)

    def _preferring(self, node: str | None) -> Any:
        """The remote function, set to prefer a node that has just come free. If that is busy or gone, any will do.

        Ray itself hears up to 100 ms late that another node is free.
        """
        if not node:
            return self.task
        affinity = self.ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        return self.task.options(scheduling_strategy=affinity(node, soft=True, _spill_on_unavailable=True))

    def _answer(self, task: Any) -> Any:
        """The result of a finished task, or None if its worker died. An error in the job is raised here."""
        try:
            return self.ray.get(task)
        except self.ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except self.ray.exceptions.RayError:
            return None


@contextmanager
def ray_pool(resources: Resources) -> Iterator[RayPool]:
    """Yield a `RayPool` that is connected, and whose workers have imported torch."""
    with ray_cluster(resources) as ray:
        pool = RayPool(ray, resources)
        pool.warm_up()
        yield pool


def _serve(work: Callable[..., Answer], stored: list[Any], resources: Resources, *job: object) -> tuple[Answer, str]:
    """Run one job in a Ray worker. Returns its answer, and the id of the node that is now free.

    The reference comes in a list, so that Ray leaves it alone and each worker reads the object only once.
    """
    import ray

    budget.take_over_process()
    with torch_settings(resources), budget.ceiling(resources, LEAST_SHARE):
        return work(_fetch(stored[0]), *job), ray.get_runtime_context().get_node_id()


@lru_cache(maxsize=1)
def _fetch(reference: Any) -> Any:
    import ray

    return ray.get(reference)
