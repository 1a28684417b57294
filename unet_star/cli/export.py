"""Turn an extended spec into plain ONNX and VNN-LIB for any VNN-COMP tool."""

import argparse
from pathlib import Path

import unet_star
from unet_star.cli.arguments import add_out


def add_planar(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--planar", action="store_true", help="write only 2D convolutions, and no ArgMax")
    parser.add_argument(
        "--planar-slices",
        dest="planar",
        action="store_const",
        const="slices",
        help="the same with the slices as a batch, which is less work than depth in the channels",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="an ONNX file")
    parser.add_argument("spec", type=Path, metavar="SPEC", help="a file that `unet-star spec` wrote")
    add_planar(parser)
    add_out(parser)


def run(arguments: argparse.Namespace) -> int:
    folder = unet_star.export(
        arguments.model, arguments.spec, arguments.out, planar=arguments.planar, force=arguments.force
    )
    print(f"Wrote {folder / 'model.onnx'} and {folder / 'property.vnnlib'}")
    return 0
