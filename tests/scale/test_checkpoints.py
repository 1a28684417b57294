"""A run that stops keeps what it proved, and resumes only on the same question."""

import errno
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from onnx_ops import load_model
from specs import perturb
from tests.scale.cases import LINE, case, decide, force_tiles, sketch, volume
from unet_star import tuning
from unet_star.cli import main
from unet_star.errors import InputError
from unet_star.search import checkpoint, job
from unet_star.search.outcomes import Verdict

FIXTURE = Path(__file__).parent / "fixtures"
ROOT = Path(__file__).parents[2]


def count_units(monkeypatch, stop_after=None):
    examine, calls = job.examine, []

    def counted(*arguments):
        if len(calls) == stop_after:
            calls.append("stopped")
            raise KeyboardInterrupt
        calls.append("examined")
        return examine(*arguments)

    monkeypatch.setattr(job, "examine", counted)
    return calls


@pytest.fixture
def stopped(monkeypatch, tmp_path):
    """The checkpoint of a tiled run that was interrupted after two units."""
    force_tiles(monkeypatch)
    with monkeypatch.context() as patch:
        count_units(patch, stop_after=2)
        assert decide(case(), checkpoint=tmp_path / "checkpoint").status == "timeout"
    return tmp_path / "checkpoint"


def test_a_resumed_run_repeats_nothing_and_ends_as_an_unbroken_one(monkeypatch, stopped):
    calls = count_units(monkeypatch)
    whole, units = decide(case()), len(calls)
    resumed = decide(case(), checkpoint=stopped)
    assert resumed.status == "complete" and len(calls) - units == units - 2
    np.testing.assert_array_equal(resumed.verdicts, whole.verdicts)
    np.testing.assert_array_equal(resumed.witness_of >= 0, whole.verdicts > 0)


def test_a_short_run_writes_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "CHECKPOINT_SECONDS", 1e9)
    decide(case(), checkpoint=tmp_path / "checkpoint")
    assert not list(tmp_path.iterdir())


def test_another_question_is_refused(stopped):
    network, image, members = case()
    before, other = stopped.read_bytes(), image + 1
    for name, question, settings in [
        ("model", (case(seed=1)[0], image, members), {}),
        ("image", (network, other, perturb(other, [LINE])), {}),
        ("perturbation", (network, image, perturb(image, [LINE + "1"])), {}),
        ("method", (network, image, members), {"method": "star"}),
    ]:
        with pytest.raises(InputError, match=f"another {name}"):
            decide(question, checkpoint=stopped, **settings)
    assert stopped.read_bytes() == before


def test_a_fill_that_only_some_members_show_is_another_question(tmp_path):
    network, image, _ = case()
    first, second = ((network, image, perturb(image, [f"scale percent=10 fill={fill}"])) for fill in (0, 5))
    decide(first, checkpoint=tmp_path / "checkpoint", timeout=0)
    with pytest.raises(InputError, match="another perturbation"):
        decide(second, checkpoint=tmp_path / "checkpoint", timeout=0)


def test_damage_is_refused_or_harmless(stopped):
    intact, question, refusals = stopped.read_bytes(), case(), 0
    expected = decide(question, checkpoint=stopped, timeout=0).verdicts
    places = np.random.default_rng(0).integers(len(intact), size=40)
    flipped = [intact[:at] + bytes([intact[at] ^ 0x10]) + intact[at + 1 :] for at in places]
    for damaged in [b"", b"not a checkpoint", intact[: len(intact) // 2], *flipped]:
        stopped.write_bytes(damaged)
        try:
            np.testing.assert_array_equal(decide(question, checkpoint=stopped, timeout=0).verdicts, expected)
        except InputError as error:
            refusals += "is damaged" in str(error)
    assert refusals > 20


def test_a_full_disk_keeps_the_last_checkpoint_and_the_run_goes_on(monkeypatch, caplog, stopped):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = stopped.read_bytes()
    monkeypatch.setattr(tuning, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(checkpoint.os, "fsync", full)
    assert decide(case(), checkpoint=stopped).status == "complete" and caplog.text.count("No space left") == 1
    assert stopped.read_bytes() == before and list(stopped.parent.iterdir()) == [stopped]


def test_out_of_memory_gives_smaller_batches_and_then_advice(monkeypatch):
    examine, exact, room = job.examine, decide(case()).verdicts, 3.0

    def cramped(problem, *rest):
        if problem.resources.memory > room:
            raise torch.OutOfMemoryError
        return examine(problem, *rest)

    monkeypatch.setattr(job, "examine", cramped)
    np.testing.assert_array_equal(decide(case(), memory=4).verdicts, exact)
    room = 0.0
    found = decide(case())
    assert found.advice == (job.OUT_OF_MEMORY.advice,) and (found.verdicts >= Verdict.UNSTABLE).all()


@pytest.mark.parametrize("name", ["checkpoint-1.npz", "checkpoint-2.npz"])
def test_the_proofs_of_an_earlier_revision_are_made_again(tmp_path, name):
    """Each fixture is of a tiled run that was interrupted, with proofs, witnesses and units that wait."""
    image = np.arange(240, dtype=np.float32).reshape(1, 2, 2, 60) % 17 / 8 - 1
    question = load_model(FIXTURE / "model.onnx").segmenter(image.shape), image, perturb(image, ["noise eps=0.03125"])
    stored = Path(shutil.copy(FIXTURE / name, tmp_path))
    assert checkpoint.is_outdated(stored)
    assert (decide(question, checkpoint=stored, timeout=0).verdicts >= Verdict.UNSTABLE).all()
    np.testing.assert_array_equal(decide(question, checkpoint=stored).verdicts, decide(question).verdicts)


def test_a_killed_command_resumes(tmp_path):
    onnx.save(sketch().proto(), tmp_path / "model.onnx")
    np.save(tmp_path / "image.npy", volume())
    text, out, stored = "beam-hardening low=0 high=0.5", tmp_path / "out", tmp_path / ".out.checkpoint"
    command = ["analyze", tmp_path / "model.onnx", tmp_path / "image.npy", "--perturb", text, "--out", out]
    # It saves after every unit, and hangs in its third.
    hanging = (
        "import sys, time; from unet_star import cli, tuning; from unet_star.search import job\n"
        "tuning.CHECKPOINT_SECONDS = tuning.WORK_PER_SAVE = 0; steps = iter([job.examine] * 2)\n"
        "job.examine = lambda *a: next(steps, lambda *_: (print(flush=True), time.sleep(600)))(*a)\n"
        "cli.main(sys.argv[1:])"
    )
    with subprocess.Popen([sys.executable, "-c", hanging, *command], stdout=subprocess.PIPE, cwd=ROOT) as process:
        assert process.stdout.readline().startswith(b"Plan: ")
        process.stdout.readline()
        process.kill()
    assert stored.exists() and not out.exists()

    assert main([*map(str, command), "--resume", "--workers", "1"]) == 0
    np.testing.assert_array_equal(np.load(out / "verdicts.npy"), decide(case(text)).verdicts)
    assert not stored.exists()
