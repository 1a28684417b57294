"""The arguments that say how a scan becomes the model's input, and how the model is run on it."""

import argparse
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import unet_star
from unet_star.cli.arguments import count, counts, non_negative, numbers

MODELS = "an ONNX file, an nnU-Net results folder or a MONAI bundle"


def add_model_and_image(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help=MODELS)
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
    add(
        "--hounsfield",
        action=argparse.BooleanOptionalAction,
        help="strengths are in the scan's units, before the window, or in the model's; needed where a scan is rescaled",
    )
    add("--channels", type=_indices, metavar="A,B", help="the scan's channels that the model takes, in its order")
    add = parser.add_argument_group("with any of these, the scan is perturbed and judged on its own grid").add_argument
    add("--grid", help="centred (default), or monai or nnunet for that framework's grid, order of steps and padding")
    add("--interpolation", help="linear (default) or cubic")
    add("--z-score", metavar="VOXELS", help="by each channel's own mean and deviation, of all or of nonzero voxels")
    add("--back", metavar="WHAT", help="interpolate the model's scores or their probabilities, or take the nearest")
    add = parser.add_argument_group("how the model is run").add_argument
    add("--output", metavar="NAME", help="the output to segment by, of a model with several")
    add(
        "--labels",
        choices=("largest", "regions"),
        help="a voxel's label is its largest channel, or each channel is a mask of its own; several Sigmoids need it",
    )
    add("--threshold", type=float, metavar="T", help="where to cut an output that is no logit and no final Sigmoid")
    add(
        "--names",
        type=lambda text: text.split(","),
        metavar="A,B",
        help="the names of labels 1, 2 and on, such as kidney,tumour",
    )
    add("--mask-map", type=_mask_map, metavar="A=B,C=D", help="the model's name or label for a mask's structures")
    add("--region-names", type=lambda text: text.split(","), metavar="A,B", help="the structures that make --region")
    add("--window", type=counts, metavar="Z,Y,X", help="verify sliding-window inference with windows of this size")
    add(
        "--overlap",
        type=non_negative,
        metavar="SHARE",
        help="the overlap of neighbouring windows; default 0.25, or nnunet's 0.5",
    )
    add("--blend", choices=("constant", "gaussian", "nnunet"), help="MONAI's two modes or nnU-Net's; default constant")
    add("--mirror", metavar="AXES", help="average each window over its flips along these of zyx")
    add_saved_pipeline(parser)


def add_saved_pipeline(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("for an nnU-Net folder or a MONAI bundle").add_argument
    add("--weights", metavar="NAME", help="another file than checkpoint_final.pth, or than the bundle's own in models")
    add("--folds", type=lambda text: text.split(","), metavar="0,1", help="default: the numbered folds, or else all")
    add(
        "--step-size",
        type=float,
        metavar="SHARE",
        help="the step between nnU-Net's windows, as a share of one; default 0.5",
    )
    add("--disable-tta", action="store_true", default=None, help="without nnU-Net's mirroring")
    add("--trainer", metavar="NAME", help="the trainer of nnU-Net's own whose network a custom one uses")
    add("--no-postprocessing", action="store_true", default=None, help="ask about the labels before post-processing")


def _mask_map(text: str) -> dict[str, str]:
    from unet_star.files.scans.contours.structures import parse_mask_map

    try:
        return parse_mask_map(text)
    except unet_star.InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _indices(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def pipeline_from(arguments: argparse.Namespace) -> dict[str, Any]:
    """A task's `preprocessing` and `deployment` arguments, from the command line and any preprocessing file."""

    def given(settings: Any) -> dict[str, Any]:
        return {f.name: value for f in fields(settings) if (value := getattr(arguments, f.name, None)) is not None}

    stated = unet_star.Preprocessing.read(arguments.preprocessing) if arguments.preprocessing else None
    return {
        "preprocessing": replace(stated or unet_star.Preprocessing(), **given(unet_star.Preprocessing)),
        "deployment": unet_star.Deployment(**given(unet_star.Deployment)),
    }
