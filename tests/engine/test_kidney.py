"""Quick rows of the trained network, against an independent prototype's verdicts."""

import csv

import numpy as np
import pytest

from onnx_ops import load_model
from specs import perturb
from tests.engine.cases import options
from unet_star.search import decide_voxels
from unet_star.search.outcomes import Verdict

SEEN_FLIPPED = 4


@pytest.fixture(scope="module")
def network(shared):
    return load_model(shared / "kidney/models/paper32.onnx").segmenter((1, 32, 32, 32))


@pytest.mark.parametrize("method", ["exact", "star"])
@pytest.mark.parametrize("number", [1, 10, 12, 15, 26, 34])
def test_a_row_agrees_with_the_reference(number, method, network, shared):
    folder = shared / "kidney"
    with (folder / "rows.csv").open(encoding="utf-8") as file:
        row = next(row for row in csv.DictReader(file) if row["row"] == str(number))
    image = np.load(folder / f"volumes/{row['image']}_32.npy").astype(np.float32).reshape(1, 32, 32, 32)
    result = decide_voxels(network, image, perturb(image, [row["perturbation"]]), options(method=method))
    with np.load(folder / "expected.npz") as maps:
        verdicts, expected = result.verdicts, maps[f"row{number}"]
    known = expected < Verdict.UNKNOWN
    np.testing.assert_array_equal(verdicts[known], expected[known])
    assert (verdicts[expected == SEEN_FLIPPED] != Verdict.ROBUST).all()
    assert np.count_nonzero(result.labels) == int(row["of_interest"])
    _, lost, unstable, unknown = np.bincount(verdicts.ravel(), minlength=4)
    assert lost + unstable <= int(row["fragile_at_most"]) and lost + unstable + unknown >= int(row["fragile_at_least"])
    assert unstable + unknown <= int(row["undecided_at_most"]) and (method == "star" or not unknown)
