"""Write a stored witness as an image."""

import argparse
from pathlib import Path

import unet_star
from unet_star.cli.arguments import numbers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="written by analyze or assess")
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--index", type=int, metavar="N", help="from 0; default the one with most flips, or the worst draw"
    )
    which.add_argument("--voxel", type=numbers, metavar="Z,Y,X", help="or a witness that flips this voxel")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help=".npy, .nii, .nii.gz, .nrrd or .mha")
    parser.add_argument("--force", action="store_true", help="replace that file")


def run(arguments: argparse.Namespace) -> int:
    unet_star.witness(arguments.folder, arguments.index, arguments.out, voxel=arguments.voxel, force=arguments.force)
    print(f"Wrote {arguments.out}.")
    return 0
