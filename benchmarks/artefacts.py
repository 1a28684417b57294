"""A scanner's artefacts on `paper32`, each with its target."""

import tempfile
from pathlib import Path

from measuring import Table, analyze, bold_if, new_parser, print_table, seconds_of

# The perturbations in grey levels, the seconds allowed, and any target for the foreground's share that stays unknown.
ROWS = (
    (["offset low=-2.5 high=2.5"], 60, 0),
    (["gain low=-0.03 high=0.03"], 60, 0),
    (["ring low=-5 high=5"], 60, 0),
    (["blur sigma=1 low=-0.2 high=0.3"], 60, 0),
    (["streak low=-5 high=5 angle=20 count=4"], 60, None),
    (["ghosting low=0 high=0.025"], 60, None),
    (["offset low=-1.3 high=1.3", "beam-hardening low=0 high=5"], 300, 0.01),
    (["offset low=-1.3 high=1.3", "gain low=-0.01 high=0.01"], 300, None),
)


def table(kidney: Path, out: Path, chosen: list[int], *options: object) -> Table:
    yield "Perturbation", "Can flip", "Unknown", "Seconds", "Target"
    inputs = kidney / "models/paper32.onnx", kidney / "volumes/kits0_32.npy"
    for number, (texts, seconds, share) in enumerate(ROWS, 1):
        if chosen and number not in chosen:
            continue
        later = [word for text in texts[1:] for word in ("--perturb", text)]
        report = analyze(*inputs, texts[0], out, *later, "--timeout", seconds, *options)
        size, unknown = report["counts"]["of_interest"], report["counts"]["unknown"]
        flips = report["counts"]["misclassified"] + report["counts"]["unstable"]
        is_missed = share is not None and unknown > share * size
        target = "" if share is None else f"{share:.0%} unknown in {seconds} s"
        title = ", then ".join(f"`{text}`" for text in texts)
        yield title, flips, bold_if(is_missed, unknown), seconds_of(report), target


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("rows", type=int, nargs="*", help="from 1; default all")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "result"
        print_table(table(arguments.data / "kidney", out, arguments.rows, "--workers", arguments.workers))
