"""Analyse a small U-Net on a generated abdomen; needs no data."""

import argparse

import unet_star
from unet_star.cli.arguments import add_options, add_out, options_from
from unet_star.cli.terminal import bracket_display, print_analysis


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_out(parser)
    add_options(parser, method=True)


def run(arguments: argparse.Namespace) -> int:
    with bracket_display(options_from(arguments)) as show:
        result = unet_star.demo(arguments.out, options=options_from(arguments), force=arguments.force, on_progress=show)
    print(f"A kidney U-Net on a phantom, under {result.report['inputs']['perturbations'][0]}")
    print_analysis(result.report)
    print(f"Open {arguments.out / 'report.html'} or {arguments.out / 'slices.png'} to see where.")
    return 0
