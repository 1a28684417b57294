"""Write an extended spec: an image, its perturbations, and a limit on the labels that one input may change."""

import argparse

import unet_star
from unet_star.cli.arguments import add_out, add_perturb, non_negative
from unet_star.cli.pipeline import add_model_and_image, add_pipeline, pipeline_from
from unet_star.cli.terminal import print_warning
from unet_star.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_image(parser)
    add_perturb(parser)
    parser.add_argument(
        "--max-changed",
        required=True,
        type=non_negative,
        metavar="SHARE",
        help="the most labels that may change, as a share of the foreground, such as 0.01",
    )
    add_out(parser, "FILE")
    add_pipeline(parser)


def run(arguments: argparse.Namespace) -> int:
    pipeline = pipeline_from(arguments)
    if stated := [name for name in pipeline["deployment"].stated() if name != "labels"]:
        raise InputError(f"a spec is about the model as it is, so it takes no --{stated[0]}")
    path = unet_star.spec(
        arguments.model,
        arguments.image,
        arguments.perturb,
        arguments.max_changed,
        arguments.out,
        preprocessing=pipeline["preprocessing"],
        mask=arguments.mask,
        labels=arguments.labels,
        force=arguments.force,
        on_warning=print_warning,
    )
    print(f"Wrote {path}; keep it with the .npy files that it names.")
    return 0
