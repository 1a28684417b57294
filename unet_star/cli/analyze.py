"""Prove, for every voxel, whether a perturbation can change its label."""

import argparse

import unet_star
from unet_star.cli.arguments import add_options, add_out, add_perturb, options_from
from unet_star.cli.pipeline import add_model_and_image, add_pipeline, add_region, pipeline_from
from unet_star.cli.terminal import bracket_display, print_analysis


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_image(parser)
    add_region(parser)
    add_perturb(parser)
    add_out(parser)
    parser.add_argument("--resume", action="store_true", help="continue a run that was killed or ran out of time")
    add_options(parser, method=True)
    add_pipeline(parser)


def run(arguments: argparse.Namespace) -> int:
    with bracket_display(options_from(arguments)) as show:
        result = unet_star.analyze(
            arguments.model,
            arguments.image,
            arguments.perturb,
            arguments.out,
            options=options_from(arguments),
            mask=arguments.mask,
            region=arguments.region,
            force=arguments.force,
            resume=arguments.resume,
            on_progress=show,
            **pipeline_from(arguments),
        )
    print_analysis(result.report)
    print(f"Wrote {arguments.out}; slices.png shows where.")
    return 0
