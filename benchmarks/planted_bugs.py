"""Plants unsound bugs in a copy of the engine, one at a time, and rechecks what it proves. Prints a Markdown table.

    python benchmarks/planted_bugs.py

Witnesses are off, since they would hide a wrong proof. Exits with 1 if `recheck` confirms a wrong verdict.
"""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from measuring import Table, print_table

ROOT = Path(__file__).resolve().parents[1]
RELU, BRANCHING = "unet_star/star/layers/relu.py", "unet_star/search/branching/branch_and_bound.py"
CONVEX_BOUND = "unet_star/bounds/convex_bound.py"
BUGS: dict[str, tuple[str, ...]] = {  # a file, some of its text, and what replaces that; perhaps several times
    "A parallelogram is too thin": (RELU, "-chord * lower / 2, 0)", "-chord * lower / 20, 0)"),
    "A crossing is not lifted": (RELU, "[neurons] + half_gap)", "[neurons])"),
    "A leak is left out of the slope": (RELU, "leak.to(slope))", "0 * leak.to(slope))"),
    "A weak neuron counts as dead": (RELU, "(star.anchor > 0).to(", "(star.anchor > 0.5).to("),
    "A radius is too small": (
        "unet_star/star/tensor_star.py",
        "= radius.to(self.anchor)",
        "= radius.to(self.anchor) / 2",
    ),
    "Too few neurons count as crossing": ("unet_star/star/walk.py", "else magnitudes))", "else 4 * magnitudes))"),
    "A sum loses a branch": (
        "unet_star/star/layers/add.py",
        "summed(first.chunks[key], second.chunks[key])",
        "first.chunks[key]",
    ),
    "A preview drops its box": ("unet_star/star/preview.py", ".clamp_(min=0))", ".zero_())"),
    "The focus has no halo": (
        "unet_star/star/focus.py",
        "(read >= 0) & (read < inputs)",
        "(read == readers) & (read < inputs)",
    ),
    "The sweep misses its kinks": ("unet_star/bounds/line_sweep.py", "x > blur, x < -blur", "x != x, x != x"),
    "A domain's range has a wrong sign": ("unet_star/bounds/domain_ranges.py", '-most, "amin"', 'most, "amin"'),
    "The dual's box is too small": (
        "unet_star/bounds/relaxation.py",
        "Domains(table[4], table[5])",
        "Domains(table[4] / 2, table[5] / 2)",
    ),
    "A split has its sides swapped": (BRANCHING, "-is_relu.to(at), is_relu.to(at)", "is_relu.to(at), -is_relu.to(at)"),
    "A split has one child twice": (
        BRANCHING,
        "domains.lower[chosen, below + 1] = at",
        "domains.upper[chosen, below + 1] = at",
    ),
    "A bound near zero counts": (BRANCHING, "(bound.last[:, 0] > 0)", "(bound.last[:, 0] > -0.1)"),
    "The convex bound drops the wrong weights": (
        CONVEX_BOUND,
        ":].clamp_(min=0)\n        return Con",
        ":].clamp_(max=0)\n        return Con",
    ),
    "Half of the corners are left out": ("unet_star/search/branching/corners.py", "1::2] = -1, 1", "1::2] = -1, -1"),
    "Intervals are too narrow": (
        "unet_star/properties/goals.py",
        "reach = abs(matrix) @",
        "reach = 0.3 * abs(matrix) @",
    ),
    "A rival class is forgotten": ("unet_star/properties/margins.py", "else channels - 1", "else 1"),
    "Half of a line is lost": (
        *("unet_star/search/cascade.py", "splits = [pieces]", "splits = [pieces[: len(pieces) // 2]]"),
        *("unet_star/search/ledger.py", "if covers(parts, unit.low, unit.high)", "if parts"),
    ),
    "A cone is too short": ("unet_star/tiling/tiles.py", "(span.stop - 1 + before) / step", "(span.stop - 1) / step"),
    "An enclosure is too small": (
        "specs/intensity_set.py",
        "anchor, (last - first) / 2)",
        "anchor, (last - first) / 4)",
    ),
    "The last slice is left out": ("specs/families/patterns.py", "slice(first, last + 1)", "slice(first, last)"),
    "A VNN-LIB box is too small": ("specs/vnnlib/region.py", "(high - low) / 2 + self._tolerance", "(high - low) / 4"),
}


def questions(home: Path, is_planted: bool) -> Iterator[tuple[Path, np.ndarray]]:
    """Each folder with its verdicts, among which `unsat` counts as robust. Each question takes another route."""
    import pytest

    import unet_star
    from tests.certificates.cases import as_fields, certified
    from tests.engine.cases import Case, options, without_witnesses
    from tests.onnx_ops.sketch import Sketch
    from tests.scale import cases as scale
    from unet_star import tuning

    seconds = 1.5 if is_planted else 20
    spans: list[tuple[tuple[float, ...], int]] = [
        ((2, 1, 2.0, 3, 0.5), 0),
        ((0, 1, 3.0, 3), 0),
        *(((s, n, r, 3), c) for s, n, r in ((3, 3, 1.0), (0, 20, 0.6)) for c in (0, 64)),
    ]
    texts = (
        "offset low=-0.5 high=0.5",
        "offset low=-2 high=2",
        "beam-hardening low=0 high=6 slices=1,2",
        "patch corner=2,5,5 size=1 low=-9 high=9",
    )
    listed: list[tuple[tuple[float, ...], int] | str] = [*spans, *texts]
    for number, question in enumerate(listed):
        with pytest.MonkeyPatch.context() as patch:
            if is_planted:
                without_witnesses(patch)
            if isinstance(question, str):
                scale.force_tiles(patch)
                patch.setattr(tuning, "LEAST_PREVIEW_COST", -np.inf)
                asked = (
                    scale.sketch().proto(),
                    scale.volume((4, 24, 24) if "patch" in question else (4, 10, 10)),
                    question,
                )
            else:
                case = Case(*question[0])
                patch.setattr(tuning, "MOST_CORNER_PARAMETERS", question[1])
                (fields := home / f"fields{number}").mkdir()
                asked = case.proto, case.image, as_fields(fields, case.image, case.set)
            yield (out := home / str(number)), certified(out, *asked, timeout=seconds).verdicts
    s = Sketch(1, 1)
    s.Abs(s.Sub("x", 0.8123))
    formulas = "(>= X_0 -1)", "(<= X_0 1)", "(<= Y_0 1e-5)"
    (spec := home / "p.vnnlib").write_text(
        "(declare-const X_0 Real)(declare-const Y_0 Real)" + "".join(f"(assert {one})" for one in formulas)
    )
    answer = unet_star.verify(
        s.proto(), spec, options=options(timeout=seconds), certificate=(out := home / "verify")
    ).result
    yield out, np.array([{"unsat": 0, "sat": 2}.get(answer, 3)])


def results(edits: tuple[str, ...], count: int | None) -> list[tuple[list[int], bool]]:
    """Each question's verdicts under a bug, and whether they are confirmed."""
    with tempfile.TemporaryDirectory() as scratch:
        for package in "unet_star", "onnx_ops", "specs", "star_check", "tests":
            shutil.copytree(ROOT / package, Path(scratch, package))
        for name, old, new in zip(edits[::3], edits[1::3], edits[2::3], strict=True):
            if (text := Path(scratch, name).read_text(encoding="utf-8")).count(old) != 1:
                sys.exit(f"{name} does not hold {old!r} exactly once")
            Path(scratch, name).write_text(text.replace(old, new), encoding="utf-8")
        words = [sys.executable, __file__, "--inside", scratch]
        words += ["--planted"] if edits else []
        words += ["--questions", str(count)] if count else []
        environment = os.environ | {"PYTHONPATH": scratch}
        return json.loads(subprocess.run(words, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def table(bugs: list[str], count: int | None) -> Table:
    yield "Bug", "Wrong verdicts", "Results with some", "Of those, rejected"
    truth = results((), count)
    if not all(is_confirmed for _, is_confirmed in truth):
        sys.exit("a proof of the sound engine is not confirmed")
    harmful = 0
    for name in bugs:
        found = results(BUGS[name], count)
        pairs = (map(np.array, (ours[0], right[0])) for ours, right in zip(found, truth, strict=True))
        wrong = [int(((ours < 2) & (ours != right) & (right != 3)).sum()) for ours, right in pairs]
        missed = sum(bool(some) and is_confirmed for some, (_, is_confirmed) in zip(wrong, found, strict=True))
        yield name, sum(wrong), np.count_nonzero(wrong), np.count_nonzero(wrong) - missed
        if missed:
            sys.exit("a wrong verdict was confirmed")
        harmful += any(wrong)
    print(f"\n{harmful} of {len(bugs)} bugs give a wrong verdict, and `recheck` rejects every result that has one.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bugs", nargs="*", default=[""], help="only those whose title holds one of these")
    parser.add_argument("--questions", type=int, help="only the first so many")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)  # the copy of the engine that this process runs
    parser.add_argument("--planted", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.inside:
        print_table(table([name for name in BUGS if any(part in name for part in arguments.bugs)], arguments.questions))
        return
    from star_check.claims import check

    asked = itertools.islice(questions(arguments.inside, arguments.planted), arguments.questions)
    print(json.dumps([(verdicts.ravel().tolist(), check(folder)[0]) for folder, verdicts in asked]))


if __name__ == "__main__":
    main()
