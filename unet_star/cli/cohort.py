"""Analyse every scan in a folder, in parallel; run it again to resume.

With --protocol, hold every scan to a battery of artefacts, write one document to sign, and exit 1 unless all pass.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import unet_star
from unet_star.cli.arguments import add_options, add_out, add_perturb, non_negative, options_from
from unet_star.cli.pipeline import MODELS, add_pipeline, add_region, pipeline_from
from unet_star.cli.planning import add_dry_run, planned
from unet_star.cli.sampling import add_sampling, optional_sampling, sampling_from
from unet_star.cli.terminal import print_lines, print_warnings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help=MODELS)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="scan files, or a folder for each DICOM series")
    parser.add_argument("--masks", type=Path, metavar="FOLDER", help="the ground truths, named like their scans")
    add_region(parser, "a folder of masks named like their scans")
    question = parser.add_mutually_exclusive_group(required=True)
    add_perturb(question, required=False)
    question.add_argument("--protocol", metavar="ct|mr|FILE", help="a battery of artefacts, each with its limits")
    parser.add_argument("--separately", action="store_true", help="analyse each perturbation alone, not all together")
    add = parser.add_argument_group("with a protocol").add_argument
    add("--versus", type=Path, metavar="MODEL", help="an earlier model, to compare with on the same draws")
    add("--pooled", action="store_true", help="deal the draws over the scans: a guarantee for a random one, not each")
    add("--groups", type=Path, metavar="CSV", help="a column scan, and others such as site or scanner")
    add = parser.add_argument_group("limits: exit 1 unless every scan is shown to keep them").add_argument
    add("--fail-above", type=non_negative, metavar="F", help="the most fragility")
    add("--min-dice", type=non_negative, metavar="D", help="the least Dice of each class with its clean segmentation")
    add("--max-volume-change", type=non_negative, metavar="ML", help="the most that each class gains or loses")
    add("--max-hausdorff", type=non_negative, metavar="MM", help="the furthest that each class's surface moves")
    add("--max-hausdorff95", type=non_negative, metavar="MM", help="the same for 95%% of the surface")
    add("--min-dice-with-mask", type=non_negative, metavar="D", help="the least Dice of each class with its mask")
    add("--min-surface-dice", type=non_negative, metavar="D", help="the least share of surface within the tolerance")
    add("--max-mean-distance", type=non_negative, metavar="MM", help="the most that a surface moves on average")
    add("--max-added-path-length", type=non_negative, metavar="MM", help="the most contour to draw anew")
    add("--max-lesions-lost", type=non_negative, metavar="N", help="the most components of each class that vanish")
    add("--max-lesions-gained", type=non_negative, metavar="N", help="the most that appear")
    add(
        "--surface-tolerance",
        type=non_negative,
        metavar="MM",
        help="the tolerance of the surface Dice and the added path length",
    )
    add_out(parser)
    add_dry_run(parser)
    add_sampling(parser, optional=True)
    add_options(parser, method=True)
    add_pipeline(parser)


def run(arguments: argparse.Namespace) -> int:
    from unet_star.study.limits import SETTINGS  # which --help must not load

    names = "model", "folder", "perturb", "out", "protocol", "versus", "pooled", "groups", "separately", "fail_above"
    limits = [name for name in SETTINGS if name != "max_fragility"]
    settings = {name: getattr(arguments, name) for name in (*names, *limits, "masks", "region", "force")}
    settings |= {"options": options_from(arguments), **pipeline_from(arguments)}
    if arguments.protocol is None:
        return _run_perturbations(arguments, settings | {"assess": optional_sampling(arguments)})
    return _run_protocol(arguments, settings | sampling_from(arguments) | {"assess": arguments.assess})


def _run_perturbations(arguments: argparse.Namespace, settings: dict[str, Any]) -> int:
    from unet_star.results import rows

    def print_row(row: dict[str, Any]) -> None:
        gate = ": ".join(filter(None, [row.get("gate"), row.get("gate_reason")]))
        words = "; ".join(filter(None, [row["status"], rows.outcome(row), gate]))
        print(f"{row.get('folder', row['scan'])}: {words}", file=sys.stderr)

    if not (report := planned(unet_star.cohort, arguments, on_row=print_row, **settings)):
        return 0
    print_lines(rows.findings(report))
    print_warnings(report)
    print(f"Wrote {arguments.out / 'cohort.csv'}.")
    return 1 if report["failing"] else 0


def _run_protocol(arguments: argparse.Namespace, settings: dict[str, Any]) -> int:
    from unet_star.results.cohort_protocol import words

    def print_row(row: dict[str, Any]) -> None:
        print(words.progress(row), file=sys.stderr, flush=True)

    if not (report := planned(unet_star.cohort, arguments, on_row=print_row, **settings)):
        return 0
    print_lines(words.findings(report))
    print_warnings(report)
    print(f"Wrote {arguments.out / 'structures.csv'}, and {arguments.out / 'report.html'} to print and sign.")
    return 0 if report["outcome"] == "passed" else 1
