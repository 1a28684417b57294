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
from unet_star.cli.planning import add_dry_run, planned
from unet_star.cli.sampling import add_sampling, sampling_from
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
    parser.add_argument("--dicom-seg", action="store_true", help="also write a SEG, with the patient's identifiers")
    add_dry_run(parser)
    add_sampling(parser, "of a protocol's assessments; by default those of its file")
    add_options(parser, method=True)
    add_pipeline(parser)


def run(arguments: argparse.Namespace) -> int:
    settings = {
        name: getattr(arguments, name) for name in ("model", "image", "out", "mask", "region", "force", "resume")
    }
    settings |= {"options": options_from(arguments), **pipeline_from(arguments)}
    sampling = sampling_from(arguments)
    if arguments.protocol is not None:
        if option := "--certificate" if arguments.certificate else arguments.dicom_seg and "--dicom-seg":
            raise InputError(f"{option} takes one question: give --perturb in place of --protocol")
        return _run_protocol(arguments, settings | sampling)
    if needless := sorted(sampling.keys() - {"seed"}):
        raise InputError(f"--{needless[0]} belongs to a statistical guarantee, so it needs --protocol, or assess")
    with bracket_display(settings["options"]) as show:
        settings |= {"perturb": arguments.perturb, "dicom_seg": arguments.dicom_seg, "on_progress": show}
        if not (result := planned(unet_star.analyze, arguments, **settings)):
            return 0
    print_analysis(result.report)
    print(f"Wrote {arguments.out}; slices.png shows where.")
    if arguments.certificate:
        print(f"To confirm its proofs: {shlex.join(['unet-star', 'recheck', str(arguments.out)])}")
    return 0


def _run_protocol(arguments: argparse.Namespace, settings: dict[str, Any]) -> int:
    def print_row(row: Any) -> None:
        print(f"{row['name']}: {signing.line(row)}", file=sys.stderr, flush=True)

    if not (
        report := planned(unet_star.protocol, arguments, protocol=arguments.protocol, on_row=print_row, **settings)
    ):
        return 0
    print_lines(
        wording.region(report)
        | {row["name"]: signing.line(row) for row in report["rows"]}
        | wording.chance_of_error(report)
    )
    print(*filter(None, [f"{report['outcome'].capitalize()}.", signing.summary(report), signing.next_step(report)]))
    print_warnings(report)
    print(f"Wrote {settings['out'] / 'report.html'}, to print and sign.")
    return 0 if report["outcome"] == "passed" else 1
