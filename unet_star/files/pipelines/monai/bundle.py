"""The bundle's files, and how its evaluator joins the parts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from onnx_ops.inference.sliding import SIGMA, Windows
from unet_star.errors import InputError
from unet_star.files.pipelines import matrices
from unet_star.files.pipelines.geometry import monai_affine
from unet_star.files.pipelines.monai import network as networks
from unet_star.files.pipelines.monai.config import Component, Config
from unet_star.files.pipelines.monai.postprocessing import Postprocessing
from unet_star.files.pipelines.monai.preprocessing import (
    Transform,
    as_list,
    steps_of,
    transforms_in,
    without_idle_scaling,
)
from unet_star.files.pipelines.monai.reduced import reduced_config, restored_config
from unet_star.files.pipelines.monai.rounding import with_leaks
from unet_star.files.pipelines.monai.spatial import PreprocessingState
from unet_star.files.pipelines.monai.statements import Statements
from unet_star.files.pipelines.networks import least_window
from unet_star.files.pipelines.pipeline import ON_A_CPU, Example, Inference, Pipeline, RawScan, Settings, blaming
from unet_star.files.pipelines.volume import PipelineImage
from unet_star.files.pipelines.weights import StoredWeights, read_settings
from unet_star.files.scans.subject import Subject

IMAGE = "image"  # the key that an evaluator gives to its network
_WINDOWS = ("roi_size", "overlap", "mode", "sigma_scale", "padding_mode", "cval")
_INFERERS = {"SimpleInferer": (), "SlidingWindowInferer": _WINDOWS, "SliceInferer": (*_WINDOWS, "spatial_dim")}
_INFERERS["SlidingWindowInfererAdapt"] = _WINDOWS
_ONLY_SPEED = "sw_batch_size sw_device device progress cache_roi_weight_map cpu_thresh buffer_steps buffer_dim"
_HANDLERS = r"Checkpoint(Loader|Saver)|\w*StatsHandler|TensorBoard\w+|Metrics?(Saver|Logger)|Log\w+|GarbageCollector"
_EVALUATOR = (
    "network inferer val_data_loader postprocessing val_handlers amp amp_kwargs device non_blocking epoch_length "
    "key_val_metric additional_metrics metric_cmp_fn compile compile_kwargs"
)
_USUAL = {"mode": "eval", "decollate": True}
_FEEDERS = r"(Thread|torch\.utils\.data\.)?DataLoader|(Cache|SmartCache|Persistent|LMDB|Decathlon)?Dataset"


@dataclass(frozen=True)
class Parts:
    """The network, inferer and transforms that a bundle's config names."""

    network: Any
    inferer: Any
    before: list[Component]
    after: list[Component]


def read_bundle(root: Path, path: Path, weights: str | None = None, postprocessing: bool = True) -> "Bundle":
    """Read the MONAI bundle at `root` from its config at `path`. `weights` names another file in the bundle's
    `models`."""
    config = Config.read(root, path)
    with blaming(str(path)):
        parts, handlers, amp = _parts(config)
        statements = Statements(config, networks.check_known(parts.network), handlers)
        file, key = statements.weights
        if not (statements.loads or weights) and "evaluator" in config.raw and file.is_file():
            raise InputError("the bundle's evaluator loads no weights; name those in its models with --weights")
        file = root / "models" / weights if weights else file
        bundle = Bundle(
            parts, StoredWeights(file, key), postprocessing, amp, _channel_names(root / "configs/metadata.json")
        )
    bundle.files = [*config.files, file]
    return bundle


class Bundle(Pipeline):
    """A MONAI bundle as a pipeline."""

    kind = "MONAI bundle"

    def __init__(self, parts: Parts, weights: StoredWeights, postprocessing: bool, amp: bool, names: list[str]) -> None:
        """Build the pipeline from a config's parts. `names` are those of the network's channels, if they are known."""
        self.parts = parts
        self.weights = [weights]
        self.files = []
        self.channels = int(networks.check_known(parts.network).get("in_channels", 1))
        self.before = steps_of(parts.before, IMAGE)
        self.inferer = _inferer(parts.inferer)
        self.after = Postprocessing(parts.before, IMAGE, networks.output_channels(parts.network), postprocessing)
        self.after.read(parts.after)
        labelling = self.after.labelling
        self.labels = labelling.rule(self.after.channels)
        self.label_steps = tuple(self.after.label_steps)
        self.names = () if labelling.painting else tuple(names[1:] if labelling.cut is None else names)
        self.steps = [*map(str, self.before), str(self.inferer), parts.network.name, *self.after.steps]
        self.warnings = (ON_A_CPU.format("MONAI"),) if amp else ()
        self._options = {"postprocessing": postprocessing, "amp": amp, "names": names}

    @cached_property
    def settings(self) -> Settings:  # type: ignore[override]
        with blaming("the bundle's config"):
            config = reduced_config(self.parts.network, self.parts.inferer, self.parts.before, self.parts.after)
        return {"config": config} | self._options

    @classmethod
    def of(cls, settings: Settings, weights: Sequence[StoredWeights]) -> "Bundle":
        parts = _parts(restored_config(settings["config"], weights[0].path.parent))[0]
        return cls(parts, weights[0], settings["postprocessing"], settings["amp"], settings["names"])

    @cached_property
    def networks(self) -> Sequence[Any]:
        self.weights[0].path.stat()  # a missing file is named before anything is built
        return [self.weights[0].given_to(self._untrained())]

    def _untrained(self) -> Any:
        with blaming(self.parts.network.name):
            return networks.built(self.parts.network, self.weights[0].bytes)

    def example(self, size: Sequence[int]) -> Example:
        channels = self.channels or 1
        noise = np.random.default_rng(0).normal(0, 1000, (channels, *size)).astype(np.float32)
        inference = self.prepare(PipelineImage.of(noise), RawScan(noise, {"affine": np.eye(4).tolist()}))
        window = [length for axis, length in enumerate(inference.windows.window) if axis != inference.flat]
        missing = None if self.weights[0].path.is_file() else self.weights[0].path
        try:
            network = self._untrained() if missing else self.networks[0]
        except FileNotFoundError as error:
            return Example(None, channels, window, Path(error.filename))
        if self.parts.network.name == "SwinUNETR":  # lowering its attention, to list the operators, takes gigabytes
            return Example(None, channels, window, missing)
        return Example(network, channels, least_window(network, channels, window), missing)

    def geometry(self, subject: Subject) -> Settings:
        assert subject.placement
        by_itk = str(self.before[0].arguments.get("reader")).lower() == "itkreader"
        return {"affine": monai_affine(subject.placement, by_itk).tolist()}

    def prepare(self, volume: PipelineImage, scan: RawScan) -> Inference:
        affine = np.array(scan.geometry["affine"])
        state = PreprocessingState(
            volume.transposed((2, 1, 0)), affine, self.after.is_nearest, self.after.undoes_normalisation
        )
        for index, step in enumerate(steps := without_idle_scaling(self.before)):
            with blaming(step.name):
                state.volume = with_leaks(step, steps[:index], state.volume, scan.image, affine)
                step(state)
        with blaming(self.inferer.name):
            return self._inference(state, **self.inferer.arguments)

    def _inference(
        self,
        state: PreprocessingState,
        roi_size: Any = -1,
        overlap: Any = 0.25,
        mode: Any = "constant",
        sigma_scale: Any = SIGMA,
        padding_mode: str = "constant",
        cval: float = 0.0,
        spatial_dim: int = 0,
    ) -> Inference:
        if mode not in ("constant", "gaussian"):
            raise InputError(f"the mode {mode!r} is not supported")
        size = state.volume.size
        given = list(roi_size) if isinstance(roi_size, list | tuple) else [roi_size] * 3
        flat = int(spatial_dim) if self.inferer.name == "SliceInferer" else None
        if flat is not None:
            given.insert(flat, 1)
        window = [matrices.checked_length(n if n and n > 0 else own) for n, own in zip(given, size, strict=True)]
        padded = np.maximum(size, window)
        state.cut(-((padded - size) // 2), padded, padding_mode, cval)
        hashable = (tuple(as_list(setting)) for setting in (window, overlap, sigma_scale))
        return Inference(
            self, state.volume, _windows(state.volume.size, *hashable, mode), flat, state.back, self.after.labelling
        )


@lru_cache(2)
def _windows(size: Any, window: Any, overlap: Any, sigma: Any, mode: Any) -> Windows:
    """The sliding windows for these settings. They are cached, since most inputs share them with the last."""
    return Windows(size, window, overlap, mode, (), sigma)


def _parts(config: Config) -> tuple[Parts, list[Component], bool]:
    """A config's parts, its handlers, and whether the network runs in float16 on a GPU."""
    amp = False
    if (evaluator := config.get("evaluator")) is None:
        network, inferer = config.get("network", "network_def"), config.get("inferer")
        before, after = config.get("preprocessing"), config.get("postprocessing")
        handlers = config.get("handlers")
    elif not isinstance(evaluator, Component) or evaluator.name != "SupervisedEvaluator":
        raise InputError(f"the evaluator {evaluator!r} is not supported")
    else:
        network = evaluator["network"]
        inferer = evaluator.get("inferer")
        before = _dataset_of(evaluator)["transform"]
        after = evaluator.get("postprocessing")
        handlers = evaluator.get("val_handlers")
        amp = bool(evaluator.get("amp"))
    handlers = [handler for handler in as_list(handlers) if handler]
    if unknown := [handler for handler in handlers if not re.fullmatch(_HANDLERS, handler.name)]:
        raise InputError(f"the handler {unknown[0].name} is not supported")
    return Parts(network, inferer, transforms_in(before), transforms_in(after)), handlers, amp


def _dataset_of(evaluator: Component) -> Component:
    """The evaluator's dataset. Refuses an evaluator or loader that may alter the items, or put the network in training
    mode."""
    for name in evaluator:
        if name not in _EVALUATOR.split() and evaluator[name] != _USUAL.get(name):
            raise InputError(f"SupervisedEvaluator with {name} is not supported")
    for part in (loader := evaluator["val_data_loader"]), loader["dataset"]:
        if not (isinstance(part, Component) and re.fullmatch(_FEEDERS, part.name)):
            raise InputError(f"reading the data by {part!r} is not supported")
    if loader.get("collate_fn") is not None:
        raise InputError(f"{loader.name} with collate_fn is not supported")
    return loader["dataset"]


def _inferer(inferer: Any) -> Transform:
    if inferer is None:
        return Transform("SimpleInferer", {})
    if not isinstance(inferer, Component) or inferer.name not in _INFERERS:
        raise InputError(f"the inferer {inferer!r} is not supported")
    if other := [name for name in inferer if name not in (*_INFERERS[inferer.name], *_ONLY_SPEED.split())]:
        raise InputError(f"{inferer.name} with {other[0]} is not supported")
    return Transform(inferer.name, {name: inferer[name] for name in inferer if name in _INFERERS[inferer.name]})


def _channel_names(metadata: Path) -> list[str]:
    """The names of the network's output channels from metadata.json; empty unless it numbers all of them."""
    if not metadata.is_file():
        return []
    outputs = read_settings(metadata).get("network_data_format", {}).get("outputs", {})
    named = outputs.get("pred", {}).get("channel_def", {})
    if not isinstance(named, dict) or set(named) != set(map(str, range(len(named)))):
        return []
    return [str(named[str(number)]) for number in range(len(named))]
