"""A real cluster of two nodes on loopback."""

import os
import signal
import socket

import numpy as np
import pytest

from specs.conditions import LabelsChanged
from tests.scale.cases import case, decide, force_tiles
from unet_star.errors import InputError
from unet_star.options import Options
from unet_star.ray_cluster import on_loopback
from unet_star.search import find_violation, turns
from unet_star.search.outcomes import Verdict

ray = pytest.importorskip("ray", reason="needs the ray extra")
WIDE = "beam-hardening low=0 high=0.5"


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


def sabotaged(monkeypatch, before):
    """Have each worker call `before` with the job that it is about to run."""
    work = turns._work

    def run(source, job):
        before(job)
        return work(source, job)

    monkeypatch.setattr(turns, "_work", run)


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
    monkeypatch.setattr("unet_star.search.workers._RayWorkers._answer", lambda self, task: None)
    found = decide(case(), ray=address)
    assert (found.verdicts == Verdict.UNKNOWN).all() and found.advice == (turns.DIED,)


def test_an_unreachable_cluster_is_bad_input(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="cannot reach a Ray cluster"):
            decide(case(), ray=f"127.0.0.1:{deaf.getsockname()[1]}")
