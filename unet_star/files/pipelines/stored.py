"""A pipeline as a result keeps it: `pipeline.json` with its settings, and a file of plain weights for each network."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from unet_star.errors import InputError
from unet_star.files.pipelines.monai.bundle import Bundle
from unet_star.files.pipelines.nnunet.cascade import Cascade
from unet_star.files.pipelines.nnunet.predictor import NnUnet
from unet_star.files.pipelines.pipeline import Pipeline, Settings, blaming
from unet_star.files.pipelines.totalsegmentator import TotalSegmentator
from unet_star.files.pipelines.weights import StoredWeights, read_settings

FORMAT = 1
SETTINGS = "pipeline.json"
_KINDS: dict[str, Callable[[Settings, Sequence[StoredWeights]], Pipeline]] = {
    NnUnet.kind: NnUnet,
    Cascade.kind: Cascade,
    Bundle.kind: Bundle.of,
    TotalSegmentator.kind: TotalSegmentator,
}


def write_stored(folder: Path, pipeline: Pipeline, more: Settings) -> None:
    """Write a pipeline's settings and weights into a folder. `more` is stored beside the settings."""
    folder.mkdir(exist_ok=True)
    for number, weights in enumerate(pipeline.weights):
        import torch

        with (folder / f"weights_{number}.pt").open("wb") as file:
            torch.save(weights.tensors, file)
    stored = {"format": FORMAT, "kind": pipeline.kind, "sha256": pipeline.sha256, "networks": len(pipeline.weights)}
    (folder / SETTINGS).write_text(json.dumps(stored | {"settings": pipeline.settings} | more, indent=1), "utf-8")


def read_stored(folder: Path) -> Settings:
    stored = read_settings(folder / SETTINGS)
    if stored.get("format") != FORMAT:
        raise InputError(f"{folder / SETTINGS} has the format {stored.get('format')}; upgrade unet-star to read it")
    return stored


def stored_pipeline(folder: Path, stored: Settings) -> Pipeline:
    """Rebuild a pipeline from its stored settings and the files of weights in `folder`. It does not take a recipe."""
    with blaming(str(folder / SETTINGS)):
        paths = sorted(folder.glob("weights_*.pt"), key=lambda path: int(path.stem.partition("_")[2]))
        if len(paths) != stored["networks"]:
            raise InputError(f"it needs {stored['networks']} files of weights, and has {len(paths)}")
        return _KINDS[stored["kind"]](stored["settings"], [StoredWeights(path) for path in paths])
