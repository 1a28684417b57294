"""An optional dependency that cannot be imported gets a message that says what to install."""

import pytest

from unet_star.errors import InputError
from unet_star.files.pipelines.weights import extra


@pytest.mark.parametrize(
    ("source", "cause"),
    [("import nowhere_at_all", "needs nowhere_at_all"), ("import math\nmath.gone", "does not fit .* 'gone'")],
)
def test_a_broken_extra_is_refused_in_one_line(tmp_path, monkeypatch, source, cause):
    (tmp_path / "framework.py").write_text(source, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=rf"{cause}.*pip install 'unet-star\[monai\]'"):
        extra("framework", "monai")
