"""A looser variant of the star is used or refused, and never ignored."""

import pytest

from unet_star.errors import InputError
from unet_star.execution.opening import pool_for
from unet_star.options import Options


@pytest.mark.parametrize(("name", "variant"), [("relu", "parallelogram"), ("concat", "rename")])
def test_a_variant_needs_a_method_that_does_not_branch(name, variant):
    with pytest.raises(InputError, match=f"--{name} {variant} .* --method star"):
        pool_for(Options(workers=1, **{name: variant})).__enter__()
    with pool_for(Options("star", workers=1, **{name: variant})) as pool:
        assert getattr(pool.options, name) == variant
