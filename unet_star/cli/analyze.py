"""Prove, for every voxel, whether a perturbation can change its label.

With --protocol, hold the image to a battery of artefacts, write one page to sign, and exit 1 unless all pass.
"""

import argparse
import shlex
import sys
from typing import Any

import unet_star
from unet_star.cli.arguments import add_options, add_out, add_perturb, options_from
from unet_star.cli.pipeline import add_model_and_image, add_pipeline, add_region, pipeline_from
from unet_star.cli.terminal import bracket_display, print_analysis, print_lines, print_warnings
from unet_star.errors import InputError
from unet_star.results import signing, wording


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_image(parser)
    add_region(parser)
    question = parser.add_mutually_exclusive_group(required=True)
    add_perturb(question, required=False)
    question.add_argument("--protocol", metavar="ct|mr|FILE", help="a battery of artefacts, each with its limits")
    add_out(parser)
    parser.add_argument("--resume", action="store_true", help="continue a run that was killed or ran out of time")
    parser.add_argument("--certificate", action="store_true", help="keep the evidence, for unet-star recheck")
    add_options(parser, method=True)
    add_pipeline(parser)


def run(arguments: argparse.Namespace) -> int:
    settings = {
        name: getattr(arguments, name) for name in ("model", "image", "out", "mask", "region", "force", "resume")
    }
    settings |= {"options": options_from(arguments), **pipeline_from(arguments)}
    if arguments.protocol is not None and arguments.certificate:
        raise InputError("--certificate takes one question: give --perturb in place of --protocol")
    if arguments.protocol is not None:
        return _run_protocol(arguments.protocol, settings)
    with bracket_display(settings["options"]) as show:
        result = unet_star.analyze(perturb=arguments.perturb, on_progress=show, **settings)
    print_analysis(result.report)
    print(f"Wrote {arguments.out}; slices.png shows where.")
    if arguments.certificate:
        print(f"To confirm its proofs: {shlex.join(['unet-star', 'recheck', str(arguments.out)])}")
    return 0


def _run_protocol(protocol: str, settings: dict[str, Any]) -> int:
    def print_row(row: dict[str, Any]) -> None:
        print(f"{row['name']}: {signing.line(row)}", file=sys.stderr, flush=True)

    report = unet_star.protocol(protocol=protocol, on_row=print_row, **settings)
    print_lines(wording.region(report) | {row["name"]: signing.line(row) for row in report["rows"]})
    print(*filter(None, [f"{report['outcome'].capitalize()}.", signing.summary(report), signing.next_step(report)]))
    print_warnings(report)
    print(f"Wrote {settings['out'] / 'report.html'}, to print and sign.")
    return 0 if report["outcome"] == "passed" else 1
