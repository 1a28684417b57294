"""Allocations past --memory fail, and what becomes of a search then."""

import threading

import numpy as np
import pytest
import torch

from tests.scale.cases import case, decide
from unet_star.errors import InputError, is_out_of_memory
from unet_star.execution import budget
from unet_star.execution.pool import one_by_one
from unet_star.execution.processes import Processes
from unet_star.options import Resources
from unet_star.search import cascade, job
from unet_star.search.outcomes import Verdict

pytestmark = pytest.mark.skipif(not budget.CAN_LIMIT, reason="only Linux has the limit")
resource = pytest.importorskip("resource")
RESOURCES = Resources(memory=2, workers=1, device="cpu")
TOO_MUCH = 3 * 10**9  # bytes, which no test touches


def fits(size):
    try:
        return np.empty(size, np.uint8).size == size
    except MemoryError:
        return False


@pytest.mark.parametrize("allocate", [lambda n: np.empty(n, np.uint8), lambda n: torch.empty(n, dtype=torch.uint8)])
def test_a_task_is_refused_past_its_memory_and_leaves_the_limit_as_it_was(allocate):
    before = resource.getrlimit(resource.RLIMIT_DATA)
    with pytest.raises(InputError, match="more than --memory 2"), budget.task_memory(RESOURCES):
        allocate(TOO_MUCH)
    assert resource.getrlimit(resource.RLIMIT_DATA) == before and fits(TOO_MUCH)


def test_what_a_caller_holds_does_not_count(monkeypatch):
    resident, mapped = budget._sizes()
    monkeypatch.setattr(budget, "_sizes", lambda: (resident + 10**11, mapped))
    with budget.task_memory(RESOURCES), budget.job_memory(RESOURCES):
        assert fits(10**9) and not fits(TOO_MUCH)


def test_another_thread_sets_no_limit():
    def task():
        with budget.task_memory(RESOURCES):
            answers.append(fits(TOO_MUCH))

    answers, thread = [], threading.Thread(target=task)
    thread.start()
    thread.join()
    assert answers == [True]


def test_a_fork_is_held_to_its_share():
    with budget.task_memory(Resources(memory=100, device="cpu")):
        done = Processes(RESOURCES, 1).each(lambda _, size: fits(size), None, one_by_one([10**6, TOO_MUCH]))
        assert [answer for _, answer in done] == [True, False] and fits(TOO_MUCH)


def test_other_errors_are_not_shortages():
    assert not is_out_of_memory(RuntimeError("could not create a primitive descriptor for a convolution"))
    with pytest.raises(ZeroDivisionError), budget.task_memory(RESOURCES):
        divmod(1, 0)


def test_a_shortage_halves_the_box(monkeypatch):
    exact, star = decide(case()).verdicts, cascade.output_star

    def hungry(found, effort):
        if (found.unit.high - found.unit.low).max() > 0.3:
            torch.empty(TOO_MUCH, dtype=torch.uint8)
        return star(found, effort)

    monkeypatch.setattr(cascade, "output_star", hungry)
    with budget.task_memory(RESOURCES):
        found = decide(case())
    np.testing.assert_array_equal(found.verdicts, exact)
    assert not found.advice


def test_a_shortage_that_nothing_cures_keeps_what_was_proved(monkeypatch):
    exact = decide(case())
    monkeypatch.setattr(cascade._Cascade, "_screen_batch", lambda *_: np.empty(2**60, np.uint8))
    found = decide(case())
    proved = found.verdicts <= Verdict.MISCLASSIFIED
    assert found.advice == (job.OUT_OF_MEMORY.advice,) and (found.verdicts == Verdict.UNKNOWN).any()
    assert proved.mean() > 0.5 and (found.verdicts == exact.verdicts)[proved].all()
