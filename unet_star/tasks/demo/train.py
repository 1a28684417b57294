"""Train the demo's U-Net on phantoms: `python -m unet_star.tasks.demo.train OUT.onnx`, a minute on one core."""

import sys

import numpy as np
import torch
from torch import Tensor, nn

from unet_star.tasks.demo.phantom import SIZE, phantom

STEPS = 500
BATCH = 2


def _stage(layer: nn.Module, width: int) -> nn.Sequential:
    return nn.Sequential(layer, nn.ReLU(), nn.Conv3d(width, width, 3, padding=1), nn.ReLU())


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.ReLU())
        self.middle = _stage(nn.Conv3d(4, 8, 2, stride=2), 8)
        self.coarse = _stage(nn.Conv3d(8, 16, 2, stride=2), 16)
        self.up = nn.Sequential(nn.ConvTranspose3d(16, 8, 2, stride=2), nn.ReLU())
        self.merge = nn.Sequential(
            nn.Conv3d(16, 8, 3, padding=1), nn.ReLU(), nn.ConvTranspose3d(8, 4, 2, stride=2), nn.ReLU()
        )
        self.head = nn.Sequential(nn.Conv3d(8, 4, 3, padding=1), nn.ReLU(), nn.Conv3d(4, 2, 1))

    def forward(self, image: Tensor) -> Tensor:
        fine = self.fine((image - 60) / 40)
        middle = self.middle(fine)
        merged = self.merge(torch.cat([middle, self.up(self.coarse(middle))], 1))
        return self.head(torch.cat([fine, merged], 1))


def batch(random: np.random.Generator, size: int) -> tuple[Tensor, Tensor]:
    images, masks = zip(*(phantom(random) for _ in range(size)), strict=True)
    return torch.from_numpy(np.stack(images)).float()[:, None], torch.from_numpy(np.stack(masks)).long()


def dice(found: Tensor, masks: Tensor) -> Tensor:
    return 2 * (found * masks).sum() / (found.sum() + masks.sum())


def train(out: str) -> None:
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    network = UNet()
    optimiser = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=STEPS)
    for _ in range(STEPS):
        images, masks = batch(random, BATCH)
        logits = network(images)
        optimiser.zero_grad()
        (nn.functional.cross_entropy(logits, masks) - dice(logits.softmax(1)[:, 1], masks)).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimiser.step()
        schedule.step()
    images, masks = batch(random, 16)
    print(f"Dice on new phantoms: {dice(network(images).argmax(1), masks):.3f}")
    example = torch.zeros(1, 1, SIZE, SIZE, SIZE)
    torch.onnx.export(network.eval(), (example,), out, input_names=["image"], output_names=["logits"], dynamo=False)


if __name__ == "__main__":
    train(sys.argv[1])
