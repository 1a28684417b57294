"""Make stand-ins for the tutorial in the working directory: `weights.pt` of a MONAI UNet, `scans/` and `masks/`."""

from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from monai.losses import DiceLoss
from monai.networks.nets import UNet

from unet_star.tasks.demo.phantom import SPACING, phantom
from unet_star.tasks.demo.train import batch

STEPS, SCANS = 150, 2


def train(random: np.random.Generator) -> None:
    torch.manual_seed(0)
    network = UNet(3, 1, 2, channels=(8, 8, 16), strides=(2, 2), norm="batch")
    optimiser = torch.optim.Adam(network.parameters(), 3e-2)
    loss = DiceLoss(include_background=False, to_onehot_y=True, softmax=True)
    images, masks = batch(random, 16)
    for step in range(STEPS):
        one = [step % len(images)]
        optimiser.zero_grad()
        loss(network(images[one] / 255), masks[one][:, None]).backward()
        optimiser.step()
    torch.save(network.state_dict(), "weights.pt")


def save(volume: np.ndarray, path: Path) -> None:
    scan = sitk.GetImageFromArray(volume)
    scan.SetSpacing(SPACING[::-1])
    scan.SetDirection(np.diag([-1.0, -1.0, 1.0]).ravel())  # RAS
    path.parent.mkdir(exist_ok=True)
    sitk.WriteImage(scan, path)


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    train(generator)
    for number in range(1, SCANS + 1):
        grey, kidneys = phantom(generator)
        save((grey / 255 * 1000 - 200).astype(np.int16), Path(f"scans/patient{number}.nii.gz"))
        save(kidneys.astype(np.uint8), Path(f"masks/patient{number}.nii.gz"))
