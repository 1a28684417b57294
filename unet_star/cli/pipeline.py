"""The arguments that say how a scan becomes the model's input, and how the model is run on it."""

import argparse
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import unet_star
from unet_star.cli.arguments import count, counts, non_negative, numbers


def add_model_and_image(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="an ONNX file")
    parser.add_argument("image", type=Path, metavar="IMAGE", help=".npy, NIfTI, NRRD, MetaImage or a DICOM folder")
    parser.add_argument("--mask", type=Path, metavar="FILE", help="the ground truth, to bound the Dice against")


def add_region(parser: argparse.ArgumentParser, masks: str = "a mask") -> None:
    box = "a box on the model's grid such as 10:20,:,32:64"
    parser.add_argument("--region", metavar="MASK|BOX", help=f"ask only about these voxels: {masks}, or {box}")


def add_pipeline(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("from a scan to the model's input, in this order").add_argument
    add("--preprocessing", type=Path, metavar="FILE", help="a TOML file of the settings below; options override it")
    add("--axes", help="where the model's z, y and x grow towards; default SAR (head, front, right), or stored")
    add("--clip", type=numbers, metavar="LOW,HIGH", help="the intensity window")
    add("--average", type=count, metavar="N", help="average over N x N x N voxels")
    add("--spacing", type=numbers, metavar="Z,Y,X", help="resample to these mm; for a .npy, the size of its voxels")
    add("--size", type=counts, metavar="Z,Y,X", help="crop or pad to this many voxels")
    add("--centre-on-mask", metavar="AXES", help="centre the crop on the mask along these of zyx")
    add("--fill", type=float, metavar="VALUE", help="outside the scan; default the window's low end")
    add("--scale", type=numbers, metavar="LOW,HIGH", help="what the window's ends map to")
    add("--normalise", type=numbers, metavar="MEAN,SD", help="or subtract a mean and divide by a deviation")
    add("--hounsfield", action="store_true", default=None, help="perturb in the scan's units, before the window")
    add = parser.add_argument_group("how the model is run").add_argument
    add("--output", metavar="NAME", help="the output to segment by, of a model with several")
    add(
        "--labels",
        choices=("largest", "regions"),
        help="a voxel's label is its largest channel (default), or each channel is a mask of its own, cut at 0.5",
    )
    add(
        "--names", type=lambda text: text.split(","), metavar="A,B", help="of labels 1, 2 and on, such as kidney,tumour"
    )
    add("--window", type=counts, metavar="Z,Y,X", help="verify sliding-window inference with windows of this size")
    add("--overlap", type=non_negative, metavar="SHARE", help="of neighbouring windows; default 0.25, or nnunet's 0.5")
    add("--blend", choices=("constant", "gaussian", "nnunet"), help="MONAI's two modes or nnU-Net's; default constant")
    add("--mirror", metavar="AXES", help="average each window over its flips along these of zyx")


def pipeline_from(arguments: argparse.Namespace) -> dict[str, Any]:
    """A task's `preprocessing` and `deployment`."""

    def given(settings: Any) -> dict[str, Any]:
        return {f.name: value for f in fields(settings) if (value := getattr(arguments, f.name)) is not None}

    stated = unet_star.Preprocessing.read(arguments.preprocessing) if arguments.preprocessing else None
    return {
        "preprocessing": replace(stated or unet_star.Preprocessing(), **given(unet_star.Preprocessing)),
        "deployment": unet_star.Deployment(**given(unet_star.Deployment)),
    }
