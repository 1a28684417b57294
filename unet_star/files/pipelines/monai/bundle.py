"""The bundle's files, and how its evaluator joins the parts."""

import re
import warnings
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from onnx_ops.assembly import INPUT, Assembly
from onnx_ops.sliding import SIGMA, Windows
from unet_star.errors import InputError
from unet_star.files.pipelines import matrices
from unet_star.files.pipelines.geometry import monai_affine
from unet_star.files.pipelines.labels import Labelling
from unet_star.files.pipelines.monai import network as networks
from unet_star.files.pipelines.monai.config import Component, Config
from unet_star.files.pipelines.monai.postprocessing import Postprocessing
from unet_star.files.pipelines.monai.preprocessing import Step, listed, steps_of, transforms_in, without_idle_scaling
from unet_star.files.pipelines.monai.rounding import check_zeros
from unet_star.files.pipelines.monai.spatial import Trip
from unet_star.files.pipelines.monai.statements import Statements
from unet_star.files.pipelines.pipeline import Example, Pipeline, Scan, blaming, in_windows, least_window
from unet_star.files.pipelines.volume import Build, Matrices, Volume
from unet_star.files.pipelines.weights import extra, read_settings

CONFIGS = ("configs/inference.json", "configs/inference.yaml", "configs/inference.yml")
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


class Bundle(Pipeline):
    kind = "MONAI bundle"

    def __init__(self, root: Path, path: Path, weights: str | None = None, postprocessing: bool = True) -> None:
        self.path, self.left_out, config = path, [], Config(root, path)
        with blaming(str(path)):
            self.definition, inferer, before, after, handlers = self._parts(config)
            self.before = steps_of(before, IMAGE)
            self.after = Postprocessing(before, IMAGE, networks.output_channels(self.definition), postprocessing)
            self.inferer = _inferer(inferer)
            self.after.read(after)
            self.label_steps = tuple(self.after.label_steps)
            self.channels = int(networks.check_known(self.definition).get("in_channels", 1))
            statements = Statements(config, self.definition, handlers)
            self.weights, self.key = statements.weights
            self.weights = root / "models" / weights if weights else self.weights
            self.names = _names(root / "configs/metadata.json", self.after.labelling)
        self.steps = [*map(str, self.before), str(self.inferer), self.definition.name, *self.after.steps]
        self.left_out += [*self.after.left_out, *statements.left_out]
        if config.assumes_cpu:
            self.left_out.append("A setting depends on torch.cuda.is_available(), and is taken as with no GPU.")

    @property
    def files(self) -> list[Path]:  # type: ignore[override]
        return [*self.definition.config.first.files, self.weights] if self.network else []

    def _parts(self, config: Config) -> tuple[Any, Any, list[Component], list[Component], list[Component]]:
        """The network, the inferer, the transforms on both sides, and the handlers."""
        if (evaluator := config.get("evaluator")) is None:
            parts = config.get("network", "network_def"), config.get("inferer"), config.get("preprocessing")
            after, handlers = config.get("postprocessing"), config.get("handlers")
        elif not isinstance(evaluator, Component) or evaluator.name != "SupervisedEvaluator":
            raise InputError(f"the evaluator {evaluator!r} is not supported")
        else:
            parts = evaluator["network"], evaluator.get("inferer"), _dataset_of(evaluator)["transform"]
            after, handlers = evaluator.get("postprocessing"), evaluator.get("val_handlers")
            if evaluator.get("amp"):
                self.left_out.append("On a GPU the bundle computes in float16 (amp). The verdicts are about float32.")
        handlers = [handler for handler in listed(handlers) if handler]
        if unknown := [handler for handler in handlers if not re.fullmatch(_HANDLERS, handler.name)]:
            raise InputError(f"the handler {unknown[0].name} is not supported")
        return parts[0], parts[1], transforms_in(parts[2]), transforms_in(after), handlers

    @cached_property
    def network(self) -> Any:
        self.weights.stat()  # a missing file is named before anything is built
        return networks.loaded(self._untrained(), self.weights, self.key)

    def _untrained(self) -> Any:
        with blaming(f"{self.path}: {self.definition.name}"):
            return networks.built(self.definition).requires_grad_(False)

    def example(self, size: Sequence[int]) -> Example:
        noise = np.random.default_rng(0).normal(0, 1000, (self.channels or 1, *size)).astype(np.float32)
        build = Build(Assembly("example", self.opsets, self.precision), noise, for_proof=False)
        trip = self._prepared(Volume.of(build, INPUT), np.eye(4), is_real=False)
        with blaming(f"{self.path}: {self.inferer.name}"):
            window, flat = self._window(trip.volume.size)
        window = [length for axis, length in enumerate(window) if axis != flat]
        missing = None if self.weights.is_file() else self.weights
        try:
            network = self._untrained() if missing else self.network
        except FileNotFoundError as error:
            return Example(None, window, Path(error.filename))
        if self.definition.name == "SwinUNETR":  # lowering its attention, to list the operators, takes gigabytes
            return Example(None, window, missing)
        return Example(network, least_window(network, self.channels or 1, window), missing)

    def _prepared(self, volume: Volume, affine: np.ndarray, is_real: bool = True) -> Trip:
        trip = Trip(volume.transposed((2, 1, 0)), affine, self.after.is_nearest)
        for index, step in enumerate(steps := without_idle_scaling(self.before)):
            with blaming(f"{self.path}: {step.name}"), warnings.catch_warnings(action="ignore"):
                if is_real:
                    check_zeros(step, steps[:index], trip.volume, affine)
                step(trip)
        return trip

    def run(self, volume: Volume, scan: Scan) -> tuple[Volume, Matrices, Labelling]:
        by_itk = str(self.before[0].arguments.get("reader")).lower() == "itkreader"
        trip, network = self._prepared(volume, monai_affine(scan, by_itk, volume.build.left_out)), self.network
        if self._is_unnormalised():
            volume.build.left_out.append(
                "In this version of MONAI, Invertd also undoes NormalizeIntensityd on the prediction, which spoils it. "
                "That is left out, as in the versions before."
            )
        with blaming(f"{self.path}: {self.inferer.name}"):
            return self._inferred(trip.volume, network, **self.inferer.arguments), trip.back, self.after.labelling

    def _window(self, size: tuple[int, ...]) -> tuple[list[int], int | None]:
        """For an image of that size, and the axis across which a 2D network sees slices."""
        given = self.inferer.arguments.get("roi_size", -1)
        flat = int(self.inferer.arguments.get("spatial_dim", 0)) if self.inferer.name == "SliceInferer" else None
        lengths = list(given) if isinstance(given, list | tuple) else [given] * 3
        if flat is not None:
            lengths.insert(flat, 1)
        return [matrices.checked_length(n if n and n > 0 else own) for n, own in zip(lengths, size, strict=True)], flat

    def _inferred(
        self,
        volume: Volume,
        network: Any,
        overlap: Any = 0.25,
        mode: Any = "constant",
        sigma_scale: Any = SIGMA,
        padding_mode: str = "constant",
        cval: float = 0.0,
        **_: Any,
    ) -> Volume:
        (window, flat), lengths = self._window(volume.size), volume.size
        if mode not in ("constant", "gaussian"):
            raise InputError(f"the mode {mode!r} is not supported")
        spans = list(zip(lengths, np.maximum(lengths, window).tolist(), strict=True))
        padded = volume.padded([matrices.centred_run(*span, padding_mode) for span in spans], cval)
        windows = Windows(padded.size, window, overlap, mode, (), sigma_scale)
        outputs = in_windows(padded, [network], windows, flat)
        return outputs.resampled([matrices.centred_run(*span).T for span in spans])

    def _is_unnormalised(self) -> bool:
        """One scale and shift for all classes changes no label, unless it meets the labels or a threshold."""
        normalisations = [step.arguments for step in self.before if step.name == "NormalizeIntensityd"]
        transform = extra("monai.transforms", "monai").NormalizeIntensityd
        if not (normalisations and self.after.is_inverted and hasattr(transform, "inverse")):
            return False
        is_uneven = any(given.get("channel_wise") or given.get("nonzero") for given in normalisations)
        return (
            is_uneven or [s for s in self.after.steps if s.startswith(("Invertd", "AsD"))][-1] != "AsDiscreted(argmax)"
        )


def _dataset_of(evaluator: Component) -> Component:
    """The evaluator must pass its items on as they are, to a network that does not train."""
    for name in evaluator:
        if name not in _EVALUATOR.split() and evaluator[name] != _USUAL.get(name):
            raise InputError(f"SupervisedEvaluator with {name} is not supported")
    for part in (loader := evaluator["val_data_loader"]), loader["dataset"]:
        if not (isinstance(part, Component) and re.fullmatch(_FEEDERS, part.name)):
            raise InputError(f"reading the data by {part!r} is not supported")
    if loader.get("collate_fn") is not None:
        raise InputError(f"{loader.name} with collate_fn is not supported")
    return loader["dataset"]


def _inferer(inferer: Any) -> Step:
    if inferer is None:
        return Step("SimpleInferer", {})
    if not isinstance(inferer, Component) or inferer.name not in _INFERERS:
        raise InputError(f"the inferer {inferer!r} is not supported")
    if other := [name for name in inferer if name not in (*_INFERERS[inferer.name], *_ONLY_SPEED.split())]:
        raise InputError(f"{inferer.name} with {other[0]} is not supported")
    return Step(inferer.name, {name: inferer[name] for name in inferer if name in _INFERERS[inferer.name]})


def _names(metadata: Path, labelling: Labelling) -> tuple[str, ...]:
    """Of the labels from 1, or of the masks, if the metadata numbers all of them."""
    if labelling.painting or not metadata.is_file():
        return ()
    outputs = read_settings(metadata).get("network_data_format", {}).get("outputs", {})
    named = outputs.get("pred", {}).get("channel_def", {})
    if not isinstance(named, dict) or set(named) != set(map(str, range(len(named)))):
        return ()
    return tuple(str(named[str(number)]) for number in range(labelling.cut is None, len(named)))
