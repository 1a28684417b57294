"""Fuzzes one of the parsers that we wrote. It needs `pip install atheris`.

    python benchmarks/fuzz.py vnnlib --seconds 150

Each text must be read, or refused in one line, quickly. Whatever the checker reads, the verifier must read alike.
Every other outcome is printed once, with its text, and the exit status is then 1.
"""

import argparse
import json
import os
import random
import re
import resource
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import atheris
import numpy as np

with atheris.instrument_imports(include=["specs", "star_check", "unet_star.files.pipelines.monai"]):
    from specs import SpecError, perturb
    from specs.families import FAMILIES
    from specs.vnnlib import read_spec
    from specs.vnnlib.parser import parse_property
    from specs.vnnlib.scanner import Scanner
    from star_check.maps import Rejected
    from star_check.perturbations import Members
    from star_check.vnnlib import read_property
    from unet_star.errors import InputError
    from unet_star.files.pipelines.monai.config import Config

MOST_SECONDS = 3  # of CPU time, for one text
MOST_BYTES = 6 * 2**30
IMAGE = np.random.default_rng(0).random((2, 4, 7, 8), np.float32)
SPACING = [2.0, 1.25, 1.0]
NUMBERS = [
    "0",
    "-0",
    "-1",
    "0.5",
    "3",
    "64",
    "1e-9",
    "1e-320",
    "1e9",
    "1e29",
    "1e400",
    "nan",
    "inf",
    "9" * 30,
    "1_0",
    "٣",
]
DECLARED = "".join(f"(declare-const {name} Real)\n" for name in ("X_0", "X_1", "Y_0", "Y_1"))
PROPERTY = """(assert (and (>= X_0 (- 1)) (< -1 X_1) (<= X_1 1e0) (> 2 X_0))) ; a box
(assert (or (and (<= X_0 0) (>= Y_0 Y_1)) (and (>= X_0 1) (or (= Y_1 1) (<= Y_0 -1)))))"""
SPECS = [
    DECLARED + PROPERTY,
    DECLARED + "(assert (<= 0 X_0 X_1 1)) (assert (not (!= (+ Y_0 (* 2 Y_1) (/ X_0 3)) (- 0.5 X_1))))",
    """(vnnlib-version <2.0>) (declare-network f (declare-input X float32 [1,2]) (declare-hidden H real [2] "h")
    (declare-output Y real [2]))
    (declare-network g (equal-to f) (declare-input A real [1,2]) (declare-output B real [2]))
    (assert (<= 0.0 X[0,1])) (assert (== X[0,0] A[0,0])) (assert (>= Y[1] (- B[0] H[0])))""",
    """(unet-star-spec 2) (anchor "a.npy") (labels regions) (spacing 2 1 1) (generators "blur sigma=1mm low=0 high=1")
    (generator "a.npy" -1 2) (max-changed 0.01)""",
]
INTENSITIES = [
    *(f"{word} {family.example}" for word, family in FAMILIES.items()),
    "patch corner=1,2,3 size=2mm low=-1 high=2 channel=1",
    "darkening threshold=0.5 eps=0.3",
    "ring low=0 high=1 radius=3mm width=2.5 centre=2,3.5 slices=0,1",
    "streak low=0 high=1 angle=20 count=3 through=1,4",
    "field file='a b.npy' low=0 high=1",
    "ghosting low=0 high=0.1 axis=z shift=2 zero=min",
    "bias-field strength=0.1 order=2",
    "blur sigma=0,1,0.4 low=0 high=1",
]
MOTIONS = ["rotation degrees=2 axis=z fill=0", "translation pixels=0,1,1mm", "scale percent=2", "shear percent=2",
           "brightness contrast=5 offset=0.1"]  # fmt: skip
EXPRESSIONS = [
    "[@n * 2, -@list[0] // 3, (@n - 1) / 2][0:2:1] + list(@list) * 2",
    "f'{@name}/{@n}.pt' if @n > 1 and not @list else os.path.join(@name, 'b') or None",
    "{'a': torch.float32, 1: max(len(@name), int('3'), float(@list#1))}['a']",
    "torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')",
    "@part.to('cpu').eval()",
    "lambda x: x > 0",
]
ENTRIES = {"n": 3, "name": "abc", "list": [1, 2.5, [3]], "part": {"_target_": "monai.A", "size": "@n"}}
CONFIGS = [
    json.dumps(ENTRIES | {"a": ["@list::0", "%list#2", "@#0", "$@n + 1", "%config.json::n", None, {"1": "@##n"}]}),
    json.dumps({"a": {"_target_": "B", "_disabled_": "$not @n", "_requires_": ["@n"], "_mode_": "default"}, "n": 1}),
]


def vnnlib(text: str, folder: Path) -> None:
    (path := folder / "fuzzed.vnnlib").write_text(text, encoding="utf-8")
    read_spec(path)


def perturbations(text: str, folder: Path) -> None:
    members = perturb(IMAGE, [text], SPACING, lambda name: IMAGE)
    members.realise(np.ones(members.parameters))


def checker_perturbations(text: str, folder: Path) -> None:
    with np.errstate(all="ignore"):
        ours = Members(IMAGE, [text], SPACING, [IMAGE])
    try:
        theirs = perturb(IMAGE, [text], SPACING, lambda name: IMAGE)
    except SpecError as error:
        raise AssertionError(f"only the checker reads it: {error}") from None
    if theirs.parameters == len(ours.generators):  # the verifier drops a parameter without a range
        point = np.random.default_rng(0).random(theirs.parameters)
        centre, radius, _ = ours.enclose(point, point)
        assert (abs(centre - theirs.realise(point)) <= 2 * radius + 1e-300).all(), "the two read other sets"


def checker_vnnlib(text: str, folder: Path) -> None:
    """The points are no round numbers, since the checker reads `<` as `<=`."""
    clauses = list(read_property(DECLARED + text, 2, 2))
    theirs = parse_property(Scanner(DECLARED + text))
    for x, y in np.random.default_rng(0).uniform(-2, 2, (12, 2, 2)):
        inside = [atoms for (low, high), atoms in clauses if (low <= x).all() and (x <= high).all()]
        is_met = any(all([*y, 0][i] - [*y, 0][j] <= limit for _, i, j, limit in atoms) for atoms in inside)
        assert is_met or not theirs.holds(x, y), "the checker misses a violation"


def config(text: str, folder: Path) -> None:
    (path := folder / "config.json").write_text(text, encoding="utf-8")
    Config.read(folder, path).get("a")


def expressions(text: str, folder: Path) -> None:
    config(json.dumps(ENTRIES | {"a": f"${text}"}), folder)


TARGETS: dict[str, tuple[Callable[[str, Path], None], list[str]]] = {
    "vnnlib": (vnnlib, SPECS),
    "perturbations": (perturbations, INTENSITIES + MOTIONS),
    "expressions": (expressions, EXPRESSIONS),
    "config": (config, CONFIGS),
    "checker-perturbations": (checker_perturbations, INTENSITIES),
    "checker-vnnlib": (checker_vnnlib, [PROPERTY]),
}
TOKEN = re.compile(r"[\w.]+|\s+|.", re.DOTALL)


def mutated(data: bytes, limit: int, seed: int, vocabulary: list[str]) -> bytes:
    """Mostly by whole tokens, which gets further into a parser than bytes do."""
    chance, tokens = random.Random(seed), TOKEN.findall(data.decode(errors="ignore"))
    if not tokens or chance.random() < 0.25:
        return atheris.Mutate(data, limit)
    start = chance.randrange(len(tokens))
    part = slice(start, start + chance.choice([0, 1, 1, 1, 3, 9]))
    other = chance.randrange(len(vocabulary))
    repeated = tokens[part] * chance.choice([0, 2, 300])
    tokens[part] = chance.choice([[chance.choice(NUMBERS)], vocabulary[other : other + chance.randint(1, 6)], repeated])
    return "".join(tokens).encode()[:limit]


class TooSlow(BaseException):
    pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=float, default=150, help="of CPU time")
    arguments = parser.parse_args()
    target, seeds = TARGETS[arguments.target]
    vocabulary = TOKEN.findall(" ".join(seeds))
    scratch = TemporaryDirectory()
    np.save((folder := Path(scratch.name)) / "a.npy", IMAGE)
    (folder / "corpus").mkdir()
    for number, seed in enumerate(seeds):
        (folder / f"corpus/{number}").write_text(seed, encoding="utf-8")
    finds: set[tuple] = set()
    runs = 0
    started = time.process_time()

    def interrupt(*_: object) -> None:
        raise TooSlow

    def run(data: bytes) -> None:
        nonlocal runs
        runs += 1
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
        try:
            with suppress(SpecError, InputError, Rejected, OSError):  # the commands print each of these as one line
                target(text := data.decode(errors="ignore"), folder)
        except (Exception, TooSlow) as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            if (kind := (type(error).__name__, Path(place.filename).name, place.lineno)) not in finds:
                finds.add(kind)
                print(*kind, repr(str(error)[:150]), f"for {text[:600]!r}", flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)
        if time.process_time() - started > arguments.seconds:
            print(f"{arguments.target}: {runs:,} texts, {len(finds)} finds", flush=True)
            scratch.cleanup()
            os._exit(bool(finds))  # libFuzzer has no way to be asked to stop

    warnings.simplefilter("error", RuntimeWarning)
    warnings.simplefilter("error", SyntaxWarning)
    signal.signal(signal.SIGPROF, interrupt)
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    flags = [sys.argv[0], str(folder / "corpus"), "-max_len=4000", "-len_control=0", "-verbosity=0", "-rss_limit_mb=0"]
    atheris.Setup(flags, run, custom_mutator=lambda data, limit, seed: mutated(data, limit, seed, vocabulary))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
