"""Waiting units in copies of the process."""

import multiprocessing
import os
import signal

import numpy as np
import pytest

from tests.scale.cases import case, decide
from unet_star.search import turns
from unet_star.search.outcomes import Verdict

pytestmark = pytest.mark.skipif(not turns.CAN_FORK, reason="only Linux forks")
WIDE = "beam-hardening low=0 high=0.5"


@pytest.fixture(scope="module")
def alone():
    return decide(case(WIDE))


def in_each_fork(monkeypatch, action):
    work, parent = turns._work, os.getpid()

    def run(source, job, *rest):
        if os.getpid() != parent:
            action(source, job)
        return work(source, job, *rest)

    monkeypatch.setattr(turns, "_work", run)
    monkeypatch.setattr(turns, "FORK_SECONDS", 0)


def test_forks_share_the_memory_and_give_the_verdicts_of_one_process(monkeypatch, alone, tmp_path):
    in_each_fork(monkeypatch, lambda source, job: (tmp_path / str(os.getpid())).write_text(str(source.options.memory)))
    found = decide(case(WIDE), workers=2, memory=4)
    assert [float(note.read_text()) for note in tmp_path.iterdir()] == pytest.approx([2.3, 2.3])
    assert found.status == "complete" and (alone.verdicts == Verdict.UNSTABLE).any()
    np.testing.assert_array_equal(found.verdicts, alone.verdicts)
    assert not multiprocessing.active_children()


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
