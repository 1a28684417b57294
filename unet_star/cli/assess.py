"""Bound what a random input does to any model's segmentation, with a statistical guarantee."""

import argparse

import unet_star
from unet_star.cli.arguments import add_limits, add_out, add_perturb, count, options_from
from unet_star.cli.pipeline import add_model_and_image, add_pipeline, add_region, pipeline_from
from unet_star.cli.planning import add_dry_run, planned
from unet_star.cli.sampling import add_sampling, sampling_from
from unet_star.cli.terminal import draws_display, print_lines, print_warnings
from unet_star.errors import InputError
from unet_star.results import likely


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_image(parser)
    add_region(parser)
    add_perturb(parser, example="gaussian-noise sigma=3.8")
    add_out(parser)
    parser.add_argument("--resume", action="store_true", help="continue a run that was killed or ran out of time")
    parser.add_argument("--draws", type=count, metavar="N", help="run N inputs, the ends first, and claim nothing more")
    add_dry_run(parser)
    add_sampling(parser)
    add_limits(parser)
    add_pipeline(parser)


def run(arguments: argparse.Namespace) -> int:
    settings = {name: getattr(arguments, name) for name in ("model", "image", "perturb", "out", "mask", "region")}
    settings |= {name: getattr(arguments, name) for name in ("draws", "force", "resume")}
    settings |= {"options": options_from(arguments), **sampling_from(arguments), **pipeline_from(arguments)}
    if arguments.draws and (needless := sorted(settings.keys() & {"risk", "confidence"})):
        raise InputError(f"--draws gives no guarantee, so it takes no --{needless[0]}")
    with draws_display() as show:
        if not (result := planned(unet_star.assess, arguments, on_progress=show, **settings)):
            return 0
    report = result.report
    print_lines(likely.findings(report) | {"Draws": likely.effort(report)})
    for line in report["advice"]:
        print(line)
    print_warnings(report)
    print(f"Wrote {arguments.out}; `unet-star report` on it shows where.")
    return 0
