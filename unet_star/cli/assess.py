"""Bound what a random input does to any model's segmentation, with a statistical guarantee."""

import argparse

import unet_star
from unet_star.cli.arguments import add_limits, add_out, add_perturb, options_from
from unet_star.cli.pipeline import add_model_and_image, add_pipeline, add_region, pipeline_from
from unet_star.cli.sampling import add_sampling, sampling_from
from unet_star.cli.terminal import print_lines, print_warnings, progress_line
from unet_star.results import likely


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_image(parser)
    add_region(parser)
    add_perturb(parser, example="gaussian-noise sigma=3.8")
    add_out(parser)
    parser.add_argument("--resume", action="store_true", help="continue a run that was killed or ran out of time")
    add_sampling(parser)
    add_limits(parser)
    add_pipeline(parser)


def run(arguments: argparse.Namespace) -> int:
    with progress_line() as show:
        report = unet_star.assess(
            arguments.model,
            arguments.image,
            arguments.perturb,
            arguments.out,
            options=options_from(arguments),
            mask=arguments.mask,
            region=arguments.region,
            force=arguments.force,
            resume=arguments.resume,
            on_progress=lambda made, needed: show(f"{made:,} of {needed:,} draws"),
            **sampling_from(arguments),
            **pipeline_from(arguments),
        ).report
    print_lines(likely.findings(report) | {"Draws": likely.effort(report)})
    for line in report["advice"]:
        print(line)
    print_warnings(report)
    print(f"Wrote {arguments.out}; `unet-star report` on it shows where.")
    return 0
