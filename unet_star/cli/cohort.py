"""Analyse every scan in a folder, in parallel; run it again to resume."""

import argparse
import sys
from pathlib import Path
from typing import Any

import unet_star
from unet_star.cli.arguments import add_options, add_out, add_perturb, non_negative, options_from
from unet_star.cli.pipeline import add_pipeline, pipeline_from
from unet_star.cli.sampling import add_sampling, optional_sampling
from unet_star.cli.terminal import print_lines, print_warnings
from unet_star.files.results import likely, wording


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="an ONNX file")
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="scan files, or a folder for each DICOM series")
    parser.add_argument("--masks", type=Path, metavar="FOLDER", help="the ground truths, named like their scans")
    add_perturb(parser)
    parser.add_argument("--separately", action="store_true", help="analyse each perturbation alone, not all together")
    parser.add_argument(
        "--fail-above", type=non_negative, metavar="F", help="exit 1 unless every fragility is proved to be at most F"
    )
    add_out(parser)
    add_sampling(parser, optional=True)
    add_options(parser, method=True)
    add_pipeline(parser)


def run(arguments: argparse.Namespace) -> int:
    words = likely if arguments.assess else wording

    def print_row(row: dict[str, Any]) -> None:
        print(f"{row.get('folder', row['scan'])}: {row['status']}; {words.row_outcome(row)}", file=sys.stderr)

    report = unet_star.cohort(
        arguments.model,
        arguments.folder,
        arguments.perturb,
        arguments.out,
        separately=arguments.separately,
        fail_above=arguments.fail_above,
        assess=optional_sampling(arguments),
        options=options_from(arguments),
        masks=arguments.masks,
        force=arguments.force,
        on_row=print_row,
        **pipeline_from(arguments),
    )
    print_lines(words.cohort_findings(report))
    print_warnings(report)
    print(f"Wrote {arguments.out / 'cohort.csv'}.")
    return 1 if report["failing"] else 0
