import io

import pytest
import tqdm.std

from unet_star.cli.progress_line import progress_line


def shown(monkeypatch, is_terminal):
    """What a command prints that loads for 100 s, and then reports at the given times."""
    now, stream = [0.0], io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(tqdm.std, "time", lambda: now[0])
    with progress_line() as show:
        for step, now[0] in enumerate([100, 100.5, 102, 103, 108]):
            show(f"step {step}")
    return stream.getvalue()


def test_a_log_gets_a_line_now_and_then(monkeypatch):
    assert shown(monkeypatch, False) == "2 s: step 2\n8 s: step 4\n"


def test_a_terminal_redraws_one_line_and_clears_it(monkeypatch):
    assert shown(monkeypatch, True) == "\r2 s: step 2\r3 s: step 3\r8 s: step 4\r           \r"


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_command_that_never_reports_prints_nothing(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    with progress_line():
        pass
    assert not stream.getvalue()
