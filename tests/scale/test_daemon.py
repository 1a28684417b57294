"""Tasks inside a process that may have no children."""

import multiprocessing

import numpy as np
import pytest

import unet_star
from tests.onnx_ops.sketch import Sketch
from unet_star.execution.processes import CAN_FORK


def run_cohort(folder):
    options = unet_star.Options(workers=2, memory=8)
    unet_star.cohort(folder / "m.onnx", folder / "scans", "offset low=-1 high=1", out=folder / "out", options=options)


@pytest.mark.skipif(not CAN_FORK, reason="needs fork")
def test_a_cohort_runs_in_a_multiprocessing_pool(tmp_path):
    s = Sketch(1, 1, 2, 2, 2)
    s.Sub("x", 100.0)
    (tmp_path / "m.onnx").write_bytes(s.proto().SerializeToString())
    (tmp_path / "scans").mkdir()
    for name, value in {"firm": 150, "near": 100.5}.items():
        np.save(tmp_path / "scans" / name, np.full((2, 2, 2), value, np.float32))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply_async(run_cohort, (tmp_path,)).get(120)
    assert [np.load(tmp_path / "out" / name / "verdicts.npy").max() for name in ("firm", "near")] == [0, 2]
