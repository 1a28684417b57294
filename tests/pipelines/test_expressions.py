"""A config's expression gives what Python would, or one refusal that names it."""

import pytest

from unet_star.errors import InputError
from unet_star.files.pipelines.monai.expressions import evaluate


def value_of(text):
    return evaluate(text, {"n": 3, "list": [1, 2]}.__getitem__, load=None)


@pytest.mark.parametrize(
    "text",
    [
        "1.5[0]",
        "@list[.5:1]",
        "@list[5]",
        "{'a': 1}['b']",
        "{@list: 1}",
        "@list // 2",
        "-@list",
        "'a' + @n",
        "1 // 0",
        "int('a')",
        "len(1)",
        pytest.param("a" + ".b" * 900 + "()", id="deep"),
        "[[[0] * 9999] * 9999] * 9999 == [[[0] * 9999] * 9999] * 9999",
    ],
)
def test_what_fails_in_python_or_is_too_large_is_refused(text):
    with pytest.raises(InputError, match="^the expression"):
        value_of(text)


@pytest.mark.parametrize(("text", "expected"), [("@n or 1 // 0", 3), ("0 and @list[5]", 0), ("@n and @list", [1, 2])])
def test_and_and_or_stop_where_python_does(text, expected):
    assert value_of(text) == expected


def test_each_operand_is_worked_out_once():
    assert value_of("(0 or " * 60 + "0" + ")" * 60) == 0
