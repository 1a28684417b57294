"""Turn an extended spec into plain ONNX and VNN-LIB for any VNN-COMP tool."""

import argparse
from pathlib import Path

import unet_star
from unet_star.cli.arguments import add_out


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="an ONNX file")
    parser.add_argument("spec", type=Path, metavar="SPEC", help="a file that `unet-star spec` wrote")
    add_out(parser)


def run(arguments: argparse.Namespace) -> int:
    folder = unet_star.export(arguments.model, arguments.spec, arguments.out, force=arguments.force)
    print(f"Wrote {folder / 'model.onnx'} and {folder / 'property.vnnlib'}")
    return 0
