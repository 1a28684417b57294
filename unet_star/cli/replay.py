"""Recheck every stored witness in onnxruntime; exits 1 on a contradiction."""

import argparse
from pathlib import Path

import unet_star


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="written by analyze, assess, tolerance or cohort")


def run(arguments: argparse.Namespace) -> int:
    replays = unet_star.replay(arguments.folder)
    for one in replays:
        confirmed = f"no contradiction; witnesses run: {one.witnesses}; unstable voxels flipped: {one.unstable}"
        if one.statistical:
            confirmed = f"no contradiction; draws run again: {one.witnesses}; the bounds follow from the stored sample"
        if own_code := " and the ".join(one.not_repeated):
            confirmed = f"the stored files are intact; no draw can be run again without the {own_code}"
        for line in one.contradictions or [confirmed]:
            print(f"{one.folder}: {line}")
    return 1 if any(one.contradictions for one in replays) else 0
