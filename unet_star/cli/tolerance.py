"""Find how strong an artefact the model tolerates on one image."""

import argparse
import sys
from typing import Any

import unet_star
from unet_star.cli.arguments import add_options, add_out, add_perturb, non_negative, numbers, options_from
from unet_star.cli.pipeline import add_model_and_image, add_pipeline, add_region, pipeline_from
from unet_star.cli.planning import add_dry_run, planned
from unet_star.cli.sampling import add_sampling, optional_sampling
from unet_star.cli.terminal import print_lines, print_warnings
from unet_star.printing import exact
from unet_star.results import likely, wording


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_image(parser)
    add_region(parser)
    add_perturb(parser, example="beam-hardening low=0 high=?")
    parser.add_argument("--search", required=True, type=numbers, metavar="LOW,HIGH", help="the values that ? may take")
    limit = parser.add_mutually_exclusive_group(required=True)
    limit.add_argument("--max-fragility", type=non_negative, metavar="F", help="the most fragility to tolerate")
    limit.add_argument(
        "--min-dice", type=non_negative, metavar="D", help="or each structure's least Dice with its clean segmentation"
    )
    add_out(parser)
    add_dry_run(parser)
    add_sampling(parser, optional=True)
    add_options(parser, method=True)
    add_pipeline(parser)


def run(arguments: argparse.Namespace) -> int:
    words = likely if arguments.assess else wording

    def print_probe(probe: Any) -> None:
        print(f"{exact(probe['strength'])}: {probe['outcome']}; {words.probe_bounds(probe)}", file=sys.stderr)

    report = planned(
        unet_star.tolerance,
        arguments,
        **{name: getattr(arguments, name) for name in ("model", "image", "perturb", "search", "out")},
        max_fragility=arguments.max_fragility,
        min_dice=arguments.min_dice,
        assess=optional_sampling(arguments),
        options=options_from(arguments),
        mask=arguments.mask,
        region=arguments.region,
        force=arguments.force,
        on_probe=print_probe,
        **pipeline_from(arguments),
    )
    if not report:
        return 0
    ending = "complete" if report["status"] == "complete" else "stopped early (timeout)"
    search = f"{ending}; {len(report['probes'])} strengths in {report['seconds']['analysis']:.1f} s"
    print_lines(words.tolerance_findings(report) | {"Search": search})
    print_warnings(report)
    print(f"Wrote {arguments.out}{'' if arguments.assess else '; tolerance.png plots both bounds'}.")
    return 0
