"""Waiting units in copies of the process."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import pytest
import torch

from specs.conditions import LabelsChanged
from tests.scale.cases import case, decide, force_tiles
from unet_star import tuning
from unet_star.execution.pool import one_by_one
from unet_star.execution.processes import Processes
from unet_star.options import Options, Resources
from unet_star.search import find_violation, scheduler
from unet_star.search.outcomes import Verdict

pytestmark = pytest.mark.skipif(not scheduler.CAN_FORK, reason="only Linux forks")
WIDE = "beam-hardening low=0 high=0.5"


@pytest.fixture(scope="module")
def alone():
    return decide(case(WIDE))


def in_each_fork(monkeypatch, action):
    work, parent = scheduler.work, os.getpid()

    def run(source, job, *rest):
        if os.getpid() != parent:
            action(source, job)
        return work(source, job, *rest)

    monkeypatch.setattr(scheduler, "work", run)
    monkeypatch.setattr(tuning, "FORK_SECONDS", 0)


def test_forks_share_the_memory_and_give_the_verdicts_of_one_process(monkeypatch, alone, tmp_path):
    in_each_fork(
        monkeypatch, lambda source, job: (tmp_path / str(os.getpid())).write_text(str(source.resources.memory))
    )
    found = decide(case(WIDE), workers=2, memory=4)
    assert [float(note.read_text("utf-8")) for note in tmp_path.iterdir()] == pytest.approx([1.7, 1.7], abs=0.1)
    assert found.status == "complete" and (alone.verdicts == Verdict.UNSTABLE).any()
    np.testing.assert_array_equal(found.verdicts, alone.verdicts)
    assert not multiprocessing.active_children()


def test_tiles_run_in_forks_if_each_has_room(monkeypatch, tmp_path):
    whole = decide(case())
    force_tiles(monkeypatch)
    in_each_fork(monkeypatch, lambda source, job: (tmp_path / str(os.getpid())).touch())
    np.testing.assert_array_equal(decide(case(), workers=2).verdicts, whole.verdicts)
    assert not any(tmp_path.iterdir())  # these tiles claim all the memory

    monkeypatch.setattr(scheduler, "tile_bytes", lambda *_: 0)
    np.testing.assert_array_equal(decide(case(), workers=2).verdicts, whole.verdicts)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(("spare", "result"), [(0, "unsat"), (-1, "sat")])
def test_a_property_is_decided_in_forks(monkeypatch, tmp_path, spare, result):
    network, image, members = case(WIDE)
    labels, options = network.segment(image)[0], Options(workers=2, device="cpu")
    fragile = np.count_nonzero(decide(case(WIDE)).verdicts)
    seen = np.count_nonzero(network.segment(members.realise(np.ones(1)))[0] != labels)
    in_each_fork(monkeypatch, lambda source, job: (tmp_path / f"{source.network.threads}").touch())
    condition, box = LabelsChanged(labels, (seen if spare else fragile) + spare), (np.zeros(1), np.ones(1))
    assert find_violation(replace(network, threads=2), members, condition, options, box).result == result
    assert [note.name for note in tmp_path.iterdir()] == ["1"]


def test_the_work_of_a_killed_fork_is_done_here(monkeypatch, alone, tmp_path):
    def die(source, job):
        (tmp_path / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)

    in_each_fork(monkeypatch, die)
    found = decide(case(WIDE), workers=2)
    assert (tmp_path / "killed").exists() and found.status == "complete"
    np.testing.assert_array_equal(found.verdicts, alone.verdicts)


def test_ctrl_c_ends_the_forks_and_proves_nothing_more(monkeypatch, alone, tmp_path):
    def interrupt_once_and_hang(source, job):
        if job.unit.high[0] == 1:
            os.kill(os.getppid(), signal.SIGINT)
            signal.pause()

    in_each_fork(monkeypatch, interrupt_once_and_hang)
    found = decide(case(WIDE), workers=2)
    assert found.status == "timeout" and not multiprocessing.active_children()
    assert not (found.verdicts == Verdict.ROBUST).any()


def test_ctrl_c_is_not_lost_while_the_forks_start(monkeypatch):
    fork = os.fork

    def interrupted_fork():
        if child := fork():
            with suppress(KeyboardInterrupt):  # as in a hook of `register_at_fork`
                signal.raise_signal(signal.SIGINT)
        return child

    monkeypatch.setattr(os, "fork", interrupted_fork)
    monkeypatch.setattr(tuning, "FORK_SECONDS", 0)
    assert decide(case(WIDE), workers=2).status == "timeout"
    assert not multiprocessing.active_children()


def assert_ends(action, seconds=30):
    gc.collect()  # sessions with threads cannot be freed in a fork
    process = multiprocessing.get_context("fork").Process(target=action)
    process.start()
    process.join(seconds)
    code = process.exitcode
    process.kill()
    process.join()
    assert code == 0


def test_closing_does_not_wait_for_the_rest_of_a_large_answer():
    def answer_at(deadline, job):
        time.sleep(max(deadline - time.time(), 0))
        return np.arange(2**18)

    def close_after_one():
        for _ in range(10):
            with closing(Processes(Resources(), 2).each(answer_at, time.time() + 0.15, one_by_one([1, 2]))) as done:
                next(done)

    assert_ends(close_after_one)


def test_a_search_outlives_a_fork_that_is_killed_as_it_answers(monkeypatch):
    def search():
        torch.set_num_threads(1)  # this is a fork too
        parent, send = os.getpid(), Connection._send

        def send_half_and_die(self, data, *rest):
            if os.getpid() == parent or len(data) <= 4:
                return send(self, data, *rest)
            send(self, data[: len(data) // 2], *rest)
            return os.kill(os.getpid(), signal.SIGKILL)

        monkeypatch.setattr(Connection, "_send", send_half_and_die)
        monkeypatch.setattr(tuning, "FORK_SECONDS", 0)
        monkeypatch.setattr(scheduler, "_forks_for", lambda *_: 2)
        decide(case("beam-hardening low=0 high=0.5"), timeout=2)

    assert_ends(search)


def test_an_error_in_a_fork_is_raised_here():
    with pytest.raises(ZeroDivisionError):
        next(Processes(Resources(), 1).each(divmod, 1, lambda: 0))


def python_threads(*_):
    return threading.active_count()


@pytest.mark.parametrize("isolated", [False, True])
def test_a_worker_has_no_thread_that_would_make_its_own_forks_unsafe(isolated):
    assert list(Processes(Resources(), 1, isolated).each(python_threads, None, one_by_one([0]))) == [(0, 1)]


ORPHAN = """
import operator, os, signal, sys
from functools import partial
from unet_star.execution.pool import one_by_one
from unet_star.execution.processes import Processes
from unet_star.options import Resources

job = partial(exec, f"import os, signal; print('started', flush=True); os.kill({os.getpid()}, 9); signal.pause()", {})
next(Processes(Resources(), 1, sys.argv[1] == "True").each(operator.call, operator.call, one_by_one([job])))
"""


@pytest.mark.parametrize("isolated", [False, True])
def test_a_busy_worker_ends_with_its_parent(isolated):
    """The output ends only once every process that holds it has."""
    command = [sys.executable, "-c", ORPHAN, str(isolated)]
    ran = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True, timeout=300)
    assert (ran.stdout, ran.returncode) == ("started\n", -signal.SIGKILL)
