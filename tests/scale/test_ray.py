"""A real cluster of two nodes on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from specs.conditions import LabelsChanged
from tests.scale.cases import case, decide, force_tiles
from unet_star.errors import InputError
from unet_star.execution.opening import pool_for
from unet_star.execution.ray_cluster import on_loopback
from unet_star.execution.ray_pool import RayPool
from unet_star.options import Options, Resources
from unet_star.search import find_violation, scheduler
from unet_star.search.outcomes import Verdict

ray = pytest.importorskip("ray", reason="needs the ray extra")
WIDE = "beam-hardening low=0 high=0.5"
ROOT = Path(__file__).parents[2]
# The line's first piece kills its worker once, and its last never ends. The driver dies when only that one is left.
DYING = """
import os, pathlib, signal, sys, time
from tests.scale.cases import case, decide
from unet_star import tuning
from unet_star.search import checkpoint, scheduler

text, address, stored = sys.argv[1:]
work, offer, mark = scheduler.work, checkpoint.Checkpoint.offer, pathlib.Path(stored).with_name("killed")

def dying_work(source, job):
    if job.unit.depth and not job.unit.low.any() and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    if job.unit.depth and job.unit.high == 1:
        time.sleep(600)
    return work(source, job)

def dying_offer(self, labels, plan, frontiers):
    offer(self, labels, plan, frontiers)
    if all(unit.depth and unit.high == 1 for unit in frontiers[0].ledger.units):
        os.kill(os.getpid(), signal.SIGKILL)

scheduler.work, checkpoint.Checkpoint.offer = dying_work, dying_offer
tuning.CHECKPOINT_SECONDS = tuning.WORK_PER_SAVE = 0
decide(case(text), ray=address, checkpoint=pathlib.Path(stored))
"""


@pytest.fixture(scope="module")
def address():
    from ray.cluster_utils import Cluster

    with on_loopback():
        node = {"num_cpus": 1, "object_store_memory": 10**8}
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        try:
            cluster.add_node(**node)
            ray.init(cluster.address, log_to_driver=False)
            yield cluster.address
        finally:
            ray.shutdown()
            cluster.shutdown()


def test_a_local_cluster_leaves_out_the_api_server_and_puts_everything_back():
    from ray._private import node, ray_constants

    def state():
        return node.Node.start_api_server, ray_constants.ENABLE_RAY_CLUSTER, dict(os.environ)

    before = state()
    with on_loopback():
        start, allows_other_hosts, environment = state()
    assert start is not before[0] and not allows_other_hosts and environment["RAY_USAGE_STATS_ENABLED"] == "0"
    assert state() == before


def sabotaged(monkeypatch, before):
    """Have each worker call `before` with the job that it is about to run."""
    work = scheduler.work

    def run(source, job):
        before(job)
        return work(source, job)

    monkeypatch.setattr(scheduler, "work", run)


def test_two_nodes_give_the_verdicts_of_one_process_though_a_worker_is_killed(monkeypatch, address, tmp_path):
    alone = decide(case(WIDE))

    def note_the_node_and_die_once(job):
        (tmp_path / f"node-{ray.get_runtime_context().get_node_id()}").touch()
        if job.unit.depth and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    sabotaged(monkeypatch, note_the_node_and_die_once)
    found = decide(case(WIDE), ray=address)
    assert (tmp_path / "killed").exists() and len(list(tmp_path.glob("node-*"))) == 2
    assert found.status == "complete" and (alone.verdicts == Verdict.UNSTABLE).any()
    np.testing.assert_array_equal(found.verdicts, alone.verdicts)


def test_nothing_is_lost_when_a_worker_is_killed_and_then_the_driver(address, tmp_path):
    stored, alone = tmp_path / "checkpoint", decide(case(WIDE))
    driver = subprocess.run([sys.executable, "-c", DYING, WIDE, address, stored], cwd=ROOT, check=False)
    assert driver.returncode == -signal.SIGKILL and (tmp_path / "killed").exists()

    kept = decide(case(WIDE), checkpoint=stored, timeout=0).verdicts
    is_decided = kept != Verdict.UNKNOWN
    assert (kept == Verdict.UNSTABLE).any() and not is_decided.all()
    np.testing.assert_array_equal(kept[is_decided], alone.verdicts[is_decided])
    resumed = decide(case(WIDE), checkpoint=stored, ray=address)
    assert resumed.status == "complete"
    np.testing.assert_array_equal(resumed.verdicts, alone.verdicts)


@pytest.mark.parametrize("trouble", ["busy", "gone"])
def test_a_job_does_not_wait_for_the_node_that_it_prefers(monkeypatch, address, trouble):
    @ray.remote(num_cpus=1)
    class Tenant:
        def node(self):
            return ray.get_runtime_context().get_node_id()

    tenant, answer = Tenant.remote(), RayPool._answer
    node = ray.get(tenant.node.remote()) if trouble == "busy" else ray.NodeID.from_random().hex()
    monkeypatch.setattr(RayPool, "_answer", lambda self, task: (answer(self, task)[0], node))
    try:
        assert decide(case(), ray=address, timeout=60).status == "complete"
    finally:
        ray.kill(tenant)


def test_ctrl_c_cancels_only_the_jobs_that_still_run(monkeypatch, address, tmp_path):
    cancel, cancelled = ray.cancel, []
    monkeypatch.setattr(ray, "cancel", lambda task, force: (cancelled.append(task), cancel(task, force=force)))
    with pool_for(Resources(ray=address, device="cpu")) as pool:
        wait, jobs = ray.wait, iter([0, 600])

        def interrupted_as_one_finishes(tasks, timeout):
            monkeypatch.setattr(ray, "wait", wait)
            wait(tasks)
            while not (tmp_path / "600").exists():  # Ray may miss the cancelling of a task that is just starting
                time.sleep(0.05)
            raise KeyboardInterrupt

        monkeypatch.setattr(ray, "wait", interrupted_as_one_finishes)
        with pytest.raises(KeyboardInterrupt):
            list(
                pool.each(
                    lambda _, seconds: ((tmp_path / str(seconds)).touch(), time.sleep(seconds)),
                    None,
                    lambda: next(jobs, None),
                )
            )
    assert len(cancelled) == 1
    with pytest.raises((ray.exceptions.TaskCancelledError, ray.exceptions.WorkerCrashedError)):
        ray.get(cancelled[0], timeout=60)


def test_tiles_and_their_reference_pass_run_on_the_cluster(monkeypatch, address):
    alone = decide(case())
    force_tiles(monkeypatch)
    found = decide(case(), ray=address)
    np.testing.assert_array_equal(found.labels, alone.labels)
    np.testing.assert_array_equal(found.verdicts, alone.verdicts)


def test_a_property_is_decided_on_the_cluster(address):
    network, _, members = question = case()
    found, options = decide(question), Options(ray=address, device="cpu")
    conditions = (LabelsChanged(found.labels, allowed) for allowed in (0, np.count_nonzero(found.verdicts)))
    assert [find_violation(network, members, one, options).result for one in conditions] == ["sat", "unsat"]


def test_work_that_no_worker_survives_stays_unknown(monkeypatch, address):
    monkeypatch.setattr(RayPool, "_answer", lambda self, task: None)
    found = decide(case(), ray=address)
    assert (found.verdicts == Verdict.UNKNOWN).all() and found.advice == (scheduler.DIED.advice,)


def test_an_unreachable_cluster_is_bad_input(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="cannot reach a Ray cluster"):
            decide(case(), ray=f"127.0.0.1:{deaf.getsockname()[1]}")
