"""Analyse every scan in a folder, in parallel; run it again to resume."""

import argparse
import sys
from pathlib import Path
from typing import Any

import unet_star
from unet_star.cli.arguments import add_options, add_out, add_perturb, non_negative, options_from
from unet_star.cli.pipeline import MODELS, add_pipeline, add_region, pipeline_from
from unet_star.cli.planning import add_dry_run, planned
from unet_star.cli.sampling import add_sampling, optional_sampling
from unet_star.cli.terminal import print_lines, print_warnings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help=MODELS)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="scan files, or a folder for each DICOM series")
    parser.add_argument("--masks", type=Path, metavar="FOLDER", help="the ground truths, named like their scans")
    add_region(parser, "a folder of masks named like their scans")
    add_perturb(parser)
    parser.add_argument("--separately", action="store_true", help="analyse each perturbation alone, not all together")
    add = parser.add_argument_group("limits: exit 1 unless every scan is shown to keep them").add_argument
    add("--fail-above", type=non_negative, metavar="F", help="the most fragility")
    add("--min-dice", type=non_negative, metavar="D", help="the least Dice of each class with its clean segmentation")
    add("--max-volume-change", type=non_negative, metavar="ML", help="the most that each class gains or loses")
    add("--max-hausdorff", type=non_negative, metavar="MM", help="the furthest that each class's surface moves")
    add("--max-hausdorff95", type=non_negative, metavar="MM", help="the same for 95%% of the surface")
    add("--min-dice-with-mask", type=non_negative, metavar="D", help="the least Dice of each class with its mask")
    add_out(parser)
    add_dry_run(parser)
    add_sampling(parser, optional=True)
    add_options(parser, method=True)
    add_pipeline(parser)


def run(arguments: argparse.Namespace) -> int:
    from unet_star.results import rows  # which --help must not load

    def print_row(row: dict[str, Any]) -> None:
        gate = ": ".join(filter(None, [row.get("gate"), row.get("gate_reason")]))
        words = "; ".join(filter(None, [row["status"], rows.outcome(row), gate]))
        print(f"{row.get('folder', row['scan'])}: {words}", file=sys.stderr)

    report = planned(
        unet_star.cohort,
        arguments,
        **{name: getattr(arguments, name) for name in ("model", "folder", "perturb", "out")},
        separately=arguments.separately,
        fail_above=arguments.fail_above,
        min_dice=arguments.min_dice,
        max_volume_change=arguments.max_volume_change,
        max_hausdorff=arguments.max_hausdorff,
        max_hausdorff95=arguments.max_hausdorff95,
        min_dice_with_mask=arguments.min_dice_with_mask,
        assess=optional_sampling(arguments),
        options=options_from(arguments),
        masks=arguments.masks,
        region=arguments.region,
        force=arguments.force,
        on_row=print_row,
        **pipeline_from(arguments),
    )
    if not report:
        return 0
    print_lines(rows.findings(report))
    print_warnings(report)
    print(f"Wrote {arguments.out / 'cohort.csv'}.")
    return 1 if report["failing"] else 0
