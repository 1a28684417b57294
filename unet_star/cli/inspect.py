"""Show a model's shapes, neurons, receptive field and every node that is not supported, or a pipeline's steps."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import unet_star
from unet_star.cli.arguments import counts
from unet_star.cli.pipeline import MODELS, add_saved_pipeline
from unet_star.cli.terminal import print_lines
from unet_star.errors import InputError

if TYPE_CHECKING:
    from onnx_ops import Description
    from unet_star.tasks.segmentation.inspect import PipelineDescription


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help=MODELS)
    parser.add_argument("--shape", type=counts, metavar="[C,]Z,Y,X", help="an image's, if the model takes several")
    parser.add_argument("--output", metavar="NAME", help="the output to segment by, of a model with several")
    parser.add_argument("--layers", action="store_true", help="also list every layer with its shape")
    add_saved_pipeline(parser)


def run(arguments: argparse.Namespace) -> int:
    from unet_star.study.deployment import FOR_PIPELINES

    given = {name: value for name in FOR_PIPELINES if (value := getattr(arguments, name)) is not None}
    deployment = unet_star.Deployment(**given)
    model = unet_star.inspect(arguments.model, arguments.shape, output=arguments.output, deployment=deployment)
    if not isinstance(model, unet_star.Description):
        _print_pipeline(model)
        return 0
    print_lines(_declared(model) | ({} if model.unsupported else _lowered(model)))
    for layer in model.layers if arguments.layers else ():
        print(f"  {layer.kind:<14}{_size(layer.shape):<24}{layer.name}")
    for problem in model.unsupported:
        print(f"Unsupported: {problem}")
    if model.unsupported:
        raise InputError(f"{arguments.model} cannot be verified; unsupported nodes: {len(model.unsupported)}")
    return 0


def _print_pipeline(pipeline: "PipelineDescription") -> None:
    print(f"{pipeline.kind} for {pipeline.channels} channel{'s' if pipeline.channels > 1 else ''}")
    for number, step in enumerate(pipeline.steps, 1):
        print(f"{number:>3}. {step}")
    if pipeline.parameters is not None:
        verdict = "only assess takes it" if pipeline.unsupported else "all its operators are supported"
        print(f"The network has {pipeline.parameters:,} weights, and {verdict}.")
    for problem in pipeline.unsupported:
        print(f"Unsupported in a proof: {problem}")
    for note in pipeline.left_out:
        print(note)
    if pipeline.missing:
        print(f"It cannot be run without {pipeline.missing}, which is missing.")


def _declared(model: "Description") -> dict[str, str]:
    return {
        "Inputs": "; ".join(f"{name} {shape}" for name, shape in model.inputs.items()),
        "Outputs": "; ".join(f"{name} {shape}" for name, shape in model.outputs.items()),
        "Weights": f"{model.parameters:,}, {model.precision}, opset {model.opset}",
    }


def _lowered(model: "Description") -> dict[str, str]:
    field = model.receptive_field
    alignment = model.alignment
    hint = {"Labels": "a Sigmoid for each channel: if they are masks of their own, use --labels regions"}
    return {
        "Shapes": f"{_size(model.shape)} to {_size(model.output_shape or ())} (channel, z, y, x)",
        "Neurons": ", ".join(f"{count:,} {kind}" for kind, count in model.neurons.items()) or "none: it is linear",
        "Receptive field": f"{_size(field)} voxels" if field else "the whole input",
        "Tiles": f"at multiples of {_size(alignment)}" if alignment else f"not possible: {model.tiling_obstacles[0]}",
        "Operators": f"all supported, as {len(model.layers)} layers",
    } | (hint if model.suggests_regions else {})


def _size(lengths: Sequence[int]) -> str:
    return " x ".join(map(str, lengths))
