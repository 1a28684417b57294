import numpy as np
import pytest

from specs import perturb


@pytest.mark.parametrize(
    "texts",
    [
        ["gamma low=0.3 high=2"],
        ["gamma low=0.8 high=1.2 range=0.2,0.7 channel=1", "offset low=-0.1 high=0.1"],
        ["offset low=-0.1 high=0.1", "gamma low=0.5 high=0.6"],
        ["noise eps=0.05", "gamma low=0.5 high=0.5 channel=0"],
    ],
)
def test_each_member_lies_in_the_mesh(texts):
    random = np.random.default_rng(0)
    members = perturb(random.random((2, 2, 3, 3)), texts)
    low, high = np.full(members.parameters, 0.2), np.full(members.parameters, 0.9)
    mesh = members.mesh(low, high, (1, 1))
    fullest = 0
    for point in random.uniform(low, high, (100, members.parameters)):
        nodes = mesh.values
        for knots, at in zip(mesh.knots, point[-len(mesh.knots) :], strict=True):
            weights = [np.interp(at, knots, unit) for unit in np.eye(len(knots))]
            nodes = np.tensordot(weights, nodes.reshape(len(knots), -1), 1)
        error, spread = members.realise(point) - nodes.reshape(members.shape), mesh.spread() + 1e-12
        assert ((mesh.below - spread <= error) & (error <= mesh.above + spread)).all()
        fullest = max(fullest, (error / (mesh.below - spread)).max())
    assert fullest > 0.1
