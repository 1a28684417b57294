"""A looser variant of the star is used or refused, and never ignored."""

import pytest

from unet_star.errors import InputError
from unet_star.options import Options
from unet_star.search import decide_voxels, find_violation


@pytest.mark.parametrize(("name", "variant"), [("relu", "parallelogram"), ("concat", "rename")])
def test_a_variant_needs_a_method_that_does_not_branch(name, variant):
    with pytest.raises(InputError, match=f"--{name} {variant} .* --method star"):
        Options(**{name: variant}).algorithm.check()
    algorithm = Options("star", **{name: variant}).algorithm
    algorithm.check()
    assert getattr(algorithm, name) == variant


@pytest.mark.parametrize("search", [decide_voxels, find_violation])
def test_a_search_refuses_a_variant_before_it_starts(search):
    with pytest.raises(InputError, match="cannot be branched on"):
        search(None, None, None, Options(relu="parallelogram"))
