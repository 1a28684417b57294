"""Code that never looks at the clock. Each test waits for a signal, so none depends on the machine's speed."""

import signal
import threading

import pytest

from tests.scale.cases import case, decide
from unet_star.execution import alarm
from unet_star.search import cascade
from unet_star.search.outcomes import Verdict

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer")


def is_set():
    return signal.getitimer(signal.ITIMER_REAL)[0] > 0


def test_it_rings_through_except_exception_and_is_gone_afterwards(monkeypatch):
    monkeypatch.setattr(alarm, "GRACE", 0.01)
    with pytest.raises(alarm.Overdue), alarm.alarm(0):
        try:
            threading.Event().wait()
        except Exception:
            pytest.fail("taken for a failure")
    assert not is_set() and signal.getsignal(signal.SIGALRM) == signal.SIG_DFL


def test_the_earlier_of_two_deadlines_holds():
    with alarm.alarm(1000):
        with alarm.alarm(10**6):
            assert signal.getitimer(signal.ITIMER_REAL)[0] < 2000
        with alarm.alarm(100):
            assert signal.getitimer(signal.ITIMER_REAL)[0] < 200
        assert signal.getitimer(signal.ITIMER_REAL)[0] > 200


def test_a_caller_keeps_its_own_handler():
    before = signal.signal(signal.SIGALRM, print)
    try:
        with alarm.alarm(100):
            assert not is_set() and signal.getsignal(signal.SIGALRM) is print
    finally:
        signal.signal(signal.SIGALRM, before)


def test_a_search_keeps_what_it_proved_before_the_alarm(monkeypatch):
    exact = decide(case()).verdicts
    monkeypatch.setattr(cascade._Cascade, "_screen_batch", lambda *_: signal.raise_signal(signal.SIGALRM))
    found = decide(case())
    proved = found.verdicts <= Verdict.MISCLASSIFIED
    assert found.status == "timeout" and (found.verdicts == Verdict.UNKNOWN).any()
    assert proved.mean() > 0.5 and (found.verdicts == exact)[proved].all()
