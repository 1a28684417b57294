"""Result folders with certificates, and ways to spoil them."""

import hashlib
import json

import numpy as np

import unet_star
from star_check.claims import VERDICTS, check
from tests.engine.cases import Case, options

WIDE = {1: (2, 1, 0.7, 3, 0.1), 3: (3, 3, 1.0, 3, 0.1), 20: (0, 20, 0.6, 3)}  # by the number of parameters


def certified(folder, proto, image, texts, deployment=None, region=None, **choices):
    settings = options(certificate=True, **choices)
    return unet_star.analyze(proto, image, texts, folder, options=settings, deployment=deployment, region=region)


def as_fields(folder, image, span):
    """The texts of the perturbations that make a `Span` of an image."""
    texts = []
    for number, field in enumerate([span.image - image, *span.generators]):
        np.save(path := folder / f"{number}.npy", field)
        texts.append(f"field file={path} low={-1 if number else 1} high=1")
    return texts


def certified_case(home, parameters, **choices):
    """The folder of a set so wide that it needs a sweep, or trees of each kind."""
    case = Case(*WIDE[parameters])
    certified(home / "out", case.proto, case.image, as_fields(home, case.image, case.set), **choices)
    return home / "out"


def confirmed(folder):
    is_confirmed, line = check(folder)
    assert is_confirmed, line
    return line


def rejected(folder):
    is_confirmed, line = check(folder)
    assert not is_confirmed and "\n" not in line
    return line


def edit_report(folder, change):
    report = json.loads((folder / "report.json").read_text("utf-8"))
    change(report)
    (folder / "report.json").write_text(json.dumps(report))


def rehash(folder, role, content):
    digest = hashlib.sha256(content).hexdigest()
    edit_report(folder, lambda report: report["inputs"][role].update(verified_sha256=digest))


def set_verdicts(folder, verdicts):
    """With figures to match, as a wrong engine would write them."""
    np.save(folder / "verdicts.npy", verdicts)
    labels = np.load(folder / "reference.npy")

    def restate(figures, inside, counted):
        counts = np.bincount(counted.ravel(), minlength=4).tolist()
        size, shared = int(inside.sum()), int((verdicts[inside] == 0).sum())
        figures["counts"].update(zip(VERDICTS, counts, strict=True), of_interest=size)
        figures["fragility"] = [sum(counts[1:3]) / size, sum(counts[1:]) / size] if size else None
        figures["dice_at_least"] = 2 * shared / (2 * shared + np.count_nonzero(verdicts))

    def change(report):
        restate(report, labels > 0, verdicts)
        for entry in report["classes"]:
            restate(entry, labels == entry["label"], verdicts[labels == entry["label"]])

    edit_report(folder, change)


def stored(folder):
    with np.load(folder / "certificate.npz") as arrays:
        return dict(arrays)


def store(folder, arrays):
    np.savez(folder / "certificate.npz", **arrays)
