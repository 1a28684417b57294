"""Make stand-ins for the tutorial in the working directory: a MONAI bundle `kidneys/`, `scans/` and `masks/`."""

import json
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from monai.losses import DiceLoss
from monai.networks.nets import UNet

from unet_star.tasks.demo.phantom import SPACING, phantom
from unet_star.tasks.demo.train import batch

STEPS = 500
SCANS = 2
NETWORK = {"spatial_dims": 3, "in_channels": 1, "out_channels": 2, "channels": (8, 8, 16), "strides": (2, 2)}
NETWORK |= {"norm": "batch"}
BEFORE = {
    "LoadImaged": {},
    "EnsureChannelFirstd": {},
    "Orientationd": {"axcodes": "SAR"},
    "Spacingd": {"pixdim": SPACING},
    "ScaleIntensityRanged": {"a_min": -200, "a_max": 800, "b_min": 0, "b_max": 1, "clip": True},
}
AFTER = {
    "Activationsd": {"softmax": True},
    "Invertd": {"transform": "@preprocessing", "orig_keys": "image", "nearest_interp": False},
    "AsDiscreted": {"argmax": True},
}


def train(random: np.random.Generator) -> UNet:
    torch.manual_seed(0)
    network = UNet(**NETWORK)
    optimiser = torch.optim.Adam(network.parameters(), 3e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)  # or the last steps decide the accuracy
    loss = DiceLoss(include_background=False, to_onehot_y=True, softmax=True)
    images, masks = batch(random, 32)
    for step in range(STEPS):
        one = [step % len(images)]
        optimiser.zero_grad()
        loss(network(images[one] / 255), masks[one][:, None]).backward()
        optimiser.step()
        schedule.step()
    return network


def save_bundle(network: UNet, root: Path) -> None:
    def composed(steps: dict, key: str) -> dict:
        return {"_target_": "Compose", "transforms": [{"_target_": name, "keys": key, **steps[name]} for name in steps]}

    config = {
        "network": {"_target_": "UNet", **NETWORK},
        "preprocessing": composed(BEFORE, "image"),
        "inferer": {"_target_": "SlidingWindowInferer", "roi_size": (32, 32, 32)},
        "postprocessing": composed(AFTER, "pred"),
    }
    for part in "configs", "models":
        (root / part).mkdir(parents=True, exist_ok=True)
    (root / "configs/inference.json").write_text(json.dumps(config, indent=1))
    torch.save(network.state_dict(), root / "models/model.pt")


def save(volume: np.ndarray, path: Path) -> None:
    scan = sitk.GetImageFromArray(volume)
    scan.SetSpacing(SPACING[::-1])
    scan.SetDirection(np.diag([-1.0, -1.0, 1.0]).ravel())  # RAS
    path.parent.mkdir(exist_ok=True)
    sitk.WriteImage(scan, path)


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    save_bundle(train(generator), Path("kidneys"))
    for number in range(1, SCANS + 1):
        grey, kidneys = phantom(generator)
        save((grey / 255 * 1000 - 200).astype(np.int16), Path(f"scans/patient{number}.nii.gz"))
        save(kidneys.astype(np.uint8), Path(f"masks/patient{number}.nii.gz"))
