import contextlib
import gzip
import operator
import random
import re
import time
from fractions import Fraction
from functools import reduce

import numpy as np
import pytest

from specs import SpecError
from specs.vnnlib import clauses, read_spec, scanner
from specs.vnnlib.deadline import Expired
from specs.vnnlib.merging import merged
from specs.vnnlib.parser import parse_property
from specs.vnnlib.scanner import Scanner

ONE = "".join(f"(declare-const {name} Real)\n" for name in ("X_0", "X_1", "Y_0", "Y_1"))
TWO = "(vnnlib-version <2.0>)\n(declare-network f\n(declare-input X real [1, 2])\n(declare-output eX real [2,1]))\n"
NAMES = {ONE: ["X_0", "X_1", "Y_0", "Y_1"], TWO: ["X[0,0]", "X[0, 1]", "eX[0,0]", "eX[1,0]"]}
NUMBERS = {"1": 1, "-1": -1, "(- 2.0)": -2, "5e-1": 0.5, "-0.0": 0, "+2": 2, ".5": 0.5, "1.E0": 1, "( - 1)": -1}
COMPARE = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


def parse(text):
    return parse_property(Scanner(text))


def term(pick, names, depth):
    """A random text, and the function of the variables that it means."""
    if not depth or pick.random() < 0.7:
        if pick.random() < 0.6:
            i = pick.randrange(4)
            return names[i], lambda v: v[i]
        word = pick.choice(list(NUMBERS))
        return word, lambda v: Fraction(NUMBERS[word])
    (a, first), (b, second) = term(pick, names, depth - 1), term(pick, names, depth - 1)
    return pick.choice([
        (f"(+ {a} {b} 1)", lambda v: first(v) + second(v) + 1),
        (f"(- {a} {b})", lambda v: first(v) - second(v)),
        (f"(- {a})", lambda v: -first(v)),
        (f"(* -2 {a} 0.25)", lambda v: -first(v) / 2),
        (f"(/ {a} 4)", lambda v: first(v) / 4),
    ])  # fmt: skip


def formula(pick, names, depth):
    gap = pick.choice([" "] * 5 + ["\t", "\n", " ; (a comment)\n"])
    if not depth or pick.random() < 0.3:
        word, (a, left), (b, right) = pick.choice(list(COMPARE)), term(pick, names, 2), term(pick, names, 2)
        return f"({word}{gap}{a} {b})", lambda v: COMPARE[word](left(v), right(v))
    word = pick.choice(["and", "or", "and", "or", "not"])
    texts, parts = zip(
        *(formula(pick, names, depth - 1) for _ in range(1 if word == "not" else pick.randint(1, 3))), strict=True
    )
    join = {"and": all, "or": any, "not": lambda truths: not truths[0]}[word]
    return f"({word} {gap.join(texts)})", lambda v: join([part(v) for part in parts])


@pytest.mark.parametrize("header", [ONE, TWO], ids=["1.0", "2.0"])
def test_random_formulas_mean_what_they_say(header):
    pick, truths = random.Random(0), set()
    for _ in range(150):
        texts, meanings = zip(*(formula(pick, NAMES[header], 3) for _ in range(pick.randint(1, 2))), strict=True)
        claim = parse(header + "".join(f"(assert {text})" for text in texts))
        for _ in range(5):
            values = [Fraction(pick.randint(-2, 2), 2) for _ in range(4)]
            truths.add(truth := all(meaning(values) for meaning in meanings))
            assert claim.holds(*np.array(values, float).reshape(2, 2)) == truth, texts
    assert truths == {False, True}


def test_a_merged_property_has_one_case_and_means_the_same():
    random, truths = np.random.default_rng(0), set()
    for _ in range(50):
        atoms = [
            f"({word} (* {k} X_{i}) {n})" for word in ("<", ">=") for k in (-2, 1) for i in (0, 1) for n in (-1, 0, 1)
        ]
        boxes = [f"(and {' '.join(random.choice(atoms, 3))})" for _ in range(3)]
        claim = parse(ONE + f"(assert (or {' '.join(boxes)}))")
        assert len((whole := merged(claim)).cases()) == 1
        for point in random.integers(-3, 4, (10, 2, 2)) / 2:
            truths.add(truth := claim.holds(*point))
            assert whole.holds(*point) == truth
    assert truths == {False, True}


def test_a_file_of_many_batches_keeps_every_bound_exactly():
    bounds = np.random.default_rng(0).standard_normal(12_000) * 10.0 ** np.tile(np.arange(-30, 30), 200)
    lines = [f"(declare-const X_{i} Real)(assert (>= {bound} X_{i}))" for i, bound in enumerate(bounds)]
    claim = parse("\n".join(["(declare-const Y_0 Real)", *lines]))
    assert claim.atoms.limit.tolist() == bounds.tolist()
    assert claim.atoms.matrix.indices.tolist() == list(range(len(bounds)))


def test_clauses_with_the_same_inputs_form_one_case():
    claim = parse(ONE + "(assert (or (<= X_0 0) (>= X_0 1)))(assert (<= Y_1 7))(assert (or (<= Y_0 1) (<= Y_0 2)))")
    assert [case.tolist() for case in claim.cases()] == [[0, 1], [2, 3]]
    rows, starts = claim.output_rows(claim.cases()[1])
    assert (claim.atoms.limit[rows].tolist(), starts.tolist()) == ([7, 1, 7, 2], [0, 2, 4])


@pytest.mark.parametrize("name", ["a.vnnlib", "a.vnnlib.gz"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_files_as_other_systems_save_them(tmp_path, name, newline):
    data = (
        ("\ufeff; née :)\n(set-logic QF_LRA)" + ONE + "(assert (<= Y_0 3))\n(check-sat) ;")
        .replace("\n", newline)
        .encode()
    )
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    assert read_spec(tmp_path / name).atoms.limit.tolist() == [3]


@pytest.mark.parametrize(
    ("header", "line", "cause"),
    [
        (ONE, "(assert (<= X_0 1)", "not closed"),
        (ONE, "(assert (<= X_0 1", "not closed"),
        (ONE, "(assert (<= X_0 1)))", "expected '\\('"),
        (ONE, "(asert (<= X_0 1))", "did you mean 'assert'"),
        (ONE, "(assert (<= X_2 1))", "X_2 is not declared"),
        (ONE, "(assert (<= X_0 nan))", "'nan' is not declared"),
        (ONE, "(assert (<= X_0 1e999))", "too large"),
        (ONE, "(assert (<= X_0 0,5))", "expected a number"),
        (ONE, "(assert (<= X_0 1_0))", "expected a number"),
        (ONE, "(assert (<= X_0))", "two terms"),
        (ONE, "(assert (<= (* X_0 X_1) 1))", "not linear"),
        (ONE, "(assert (<= (/ X_0 0) 1))", "divisor"),
        (ONE, "(assert (<= (* 1e300 1e300 X_0) X_1))", "overflows"),
        (ONE, "(assert (<= (* 1e-300 1e-300 X_0) X_1))", "underflows"),
        (ONE, "(assert (<= X_0 1e-999999999))", "limit of 5,000 digits"),
        (ONE, "(assert (<= X_0 (* " + "1e-300 " * 99 + ")))", "limit of 5,000 digits"),
        (ONE, "(assert (or))", "needs a formula"),
        (ONE, "(assert (xor (<= X_0 1)))", "expected and, or"),
        (ONE, "(declare-const X_1 Real)", "declared twice"),
        (ONE, "(declare-const X_3 Real)", "X_2 is not"),
        (ONE, "(declare-const X_2 Int)", "expected 'Real'"),
        (ONE, "(assert " + "(and " * 5000, "nest deeper"),
        (ONE, "(assert (<= " + "(- " * 5000, "nest deeper"),
        (ONE, "(assert (or (<= Y_0 0) (<= Y_1 0)))" * 60, "limit of 500,000 disjuncts"),
        (TWO, "(assert (<= X[0, 2] 1))", "outside"),
        (TWO, "(assert (<= (+ X[1,0]) 1))", "outside"),
        (TWO, "(assert (<= X[0] 1))", "one index for each axis"),
        (TWO, "(assert (<= X_0 1))", "not declared"),
        (TWO, "(vnnlib-version <3.0>)", "only <1.0> and <2.0>"),
        (TWO, "(declare-network g (declare-input A real [99999,99999]))", "variables"),
        (TWO, "(declare-network g (declare-input X real [1]))", "name of its own"),
        (TWO, "(declare-network g (equal-to h))", "not an earlier network"),
    ],
    ids=lambda value: "" if value in NAMES else value[:30],
)
def test_a_fault_is_named_with_its_line(header, line, cause):
    with pytest.raises(SpecError, match=f"^line 5: .*{cause}"):
        parse(f"{header}{line}\n(assert (<= 0 1))\n")


def test_comparisons_that_multiply_out_too_far_are_refused(monkeypatch):
    monkeypatch.setattr(clauses, "MOST_MENTIONS", 50)
    with pytest.raises(SpecError, match="limit of 50 comparisons"):
        parse(ONE + f"(assert (or (and {'(<= X_0 1)' * 9}) (<= Y_0 1)))" * 3)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("big.vnnlib", b" " * 2000, "past the limit"),
        ("bomb.vnnlib.gz", gzip.compress(b" " * 2000), "past the limit"),
        ("cut.vnnlib.gz", gzip.compress(ONE.encode())[:-9], "whole gzip"),
        ("wide.vnnlib", ONE.encode("utf-16"), "not UTF-8"),
        ("empty.vnnlib", b"", "X_0 is not declared"),
    ],
    ids=["big", "bomb", "cut", "wide", "empty"],
)
def test_a_bad_file_is_named(tmp_path, monkeypatch, name, data, cause):
    monkeypatch.setattr(scanner, "MOST_BYTES", 1000)
    (tmp_path / name).write_bytes(data)
    with pytest.raises(SpecError, match=f"{name}: .*{cause}"):
        read_spec(tmp_path / name)


def outcome(text):
    with contextlib.suppress(SpecError):
        claim = parse(text)
        rows = np.column_stack([claim.atoms.matrix.toarray(), claim.atoms.limit, claim.atoms.strict])
        return [rows[claim.common].tolist(), rows[claim.mentions].tolist(), claim.starts.tolist()]


@pytest.mark.filterwarnings("error")
def test_damaged_text_is_refused_or_read_alike_in_bulk_and_by_descent(monkeypatch):
    pick, texts = random.Random(1), []
    scraps = [*'()[],;"-+.e09 \n<=\0\xa0٣', "X_", "1e400", "(and", "(or ", "(assert", "9" * 5000, "(- ", "X[0,0]"]

    def damage(text, _):
        at = pick.randrange(len(text))
        return text[:at] + pick.choice(["", pick.choice(scraps)]) + text[at + pick.randrange(3) :]

    for header in [ONE, TWO] * 1000:
        text = header + "".join(f"(assert {formula(pick, NAMES[header], depth)[0]})" for depth in (0, 2))
        texts.append(reduce(damage, range(pick.randint(1, 2)), text))
    in_bulk = list(map(outcome, texts))
    monkeypatch.setattr(Scanner, "take", lambda self, pattern: "")
    for text, found in zip(texts, in_bulk, strict=True):
        assert outcome(text) == found, re.sub("9{99,}", "9...", text)
    assert 100 < sum(found is not None for found in in_bulk) < 1900


@pytest.mark.parametrize(
    ("formula", "row"),
    [
        ("(<= (- (+ X_0 1e30 0.1) 1e30) X_1)", [1, -1, 0, 0, -0.1]),
        ("(<= (- (* 1.00000000000000000001 X_0) X_0) Y_0)", [1e-20, 0, -1, 0, 0]),
        ("(<= (* 3 X_0) 0.3)", [1, 0, 0, 0, 0.1]),
        ("(< 0.1 0.10000000000000000001)", [0, 0, 0, 0, 1]),
    ],
)
def test_arithmetic_is_exact_and_rounded_once(formula, row):
    atoms = parse(ONE + f"(assert {formula})").atoms
    assert [*atoms.matrix.toarray()[0], *atoms.limit] == row


def test_reading_stops_at_a_deadline():
    with pytest.raises(Expired):
        parse_property(Scanner(ONE), time.monotonic())
