"""How much is proved of untrained MONAI networks with attention, when one voxel moves. Prints a Markdown table."""

import argparse
import time
from collections.abc import Callable

import numpy as np
from measuring import Table, brief, print_table

import unet_star

import torch  # isort: skip  (after unet_star, whose settings come first)
from monai.networks.nets import UNETR, SwinUNETR  # isort: skip

RADIUS = 0.001


def unetr(side: int) -> tuple[torch.nn.Module, tuple[int, ...]]:
    return UNETR(1, 2, side, feature_size=4, hidden_size=24, mlp_dim=48, num_heads=2), (side,) * 3


def swin(side: int) -> tuple[torch.nn.Module, tuple[int, ...]]:
    """One axis is doubled, since InstanceNorm needs more than one voxel at the bottom."""
    return SwinUNETR(1, 2, feature_size=12, depths=[1] * 4), (2 * side, side, side)


NETWORKS: dict[str, tuple[str, Callable[[int], tuple[torch.nn.Module, tuple[int, ...]]]]] = {
    "unetr": ("UNETR of width 24", unetr),
    "swin": ("SwinUNETR of width 12", swin),
}


def table(arguments: argparse.Namespace) -> Table:
    yield f"Untrained, with one voxel moved by ±{RADIUS}", "Size", "Voxels decided", "CPU seconds"
    for name in arguments.networks:
        title, build = NETWORKS[name]
        torch.manual_seed(0)
        network, shape = build(arguments.side)
        image = np.random.default_rng(0).standard_normal(shape, np.float32)
        image[0, 0, 0] = 0
        patch = f"patch corner=0,0,0 size=1 low={-RADIUS} high={RADIUS}"
        options = unet_star.Options(timeout=arguments.timeout, workers=1, memory=arguments.memory)
        started = time.process_time()
        report = unet_star.analyze(network.eval(), image, patch, options=options).report
        seconds = brief(time.process_time() - started) + (" (timeout)" if report["status"] == "timeout" else "")
        yield title, " × ".join(map(str, shape)), f"{1 - report['counts']['unknown'] / image.size:.1%}", seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--side", type=int, default=32, help="of the image")
    parser.add_argument("--timeout", type=float, default=240)
    parser.add_argument("--memory", type=float, default=12, help="in GB")
    print_table(table(parser.parse_args()))
