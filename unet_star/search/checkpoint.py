"""Checkpoints: a search's ledgers on disk, as a `.npz` of plain arrays whose CRCs show any damage."""

import hashlib
import json
import logging
import os
import zipfile
import zlib
from contextlib import suppress
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from specs.windows import Window
from unet_star import tuning
from unet_star.archive import save_arrays
from unet_star.clock import Clock
from unet_star.errors import InputError, one_line
from unet_star.properties.problem import EACH, Witness
from unet_star.revision import REVISION
from unet_star.search.frontier import Frontier
from unet_star.search.ledger import Ledger
from unet_star.search.outcomes import ProofForecast
from unet_star.search.part import TilePart
from unet_star.search.unit import Unit
from unet_star.tiling.scan import TileableScan
from unet_star.tiling.tiles import Tile, TilePlan

FORMAT = 3
_DAMAGE = ValueError, LookupError, TypeError, EOFError, RuntimeError, OSError, zipfile.BadZipFile, zlib.error


class Checkpoint:
    """The file in which one scan's search keeps its progress, and from which it resumes."""

    def __init__(self, path: Path, scan: TileableScan, clock: Clock) -> None:
        self.path = path
        self.scan = scan
        self.clock = clock
        self._due = tuning.CHECKPOINT_SECONDS
        self._has_failed = False

    def load(self) -> tuple[np.ndarray, TilePlan, list[Frontier]] | None:
        """The stored reference labels, plan of tiles and frontiers, or None if there is no checkpoint to resume from.

        One of an earlier revision is ignored, so its proofs are made again. One that is damaged, of a later format, or
        of another question raises `InputError`.
        """
        if not self.path.exists():
            return None
        try:
            with np.load(self.path) as stored:
                arrays = {name: stored[name] for name in stored}
            state = json.loads(arrays["state"].tobytes())
            if state["format"] > FORMAT:
                refusal = f"has format {state['format']!r}, and this version of unet-star reads 1 to {FORMAT}"
            elif state.get("revision", 0) < REVISION:
                return None
            elif changes := [name for name, digest in self._question.items() if state["question"].get(name) != digest]:
                refusal = f"was made with another {changes[0]}"
            else:
                labels = arrays["labels"]
                frontiers = [_read(entry, labels, arrays) for entry in state["frontiers"]]
                cones = [(_window(window), cone and _window(cone)) for window, cone in state["cones"]]
                if any(one.error_probability for one in frontiers):  # so that one seed made all of the result's probes
                    self.scan.algorithm = replace(self.scan.algorithm, seed=state["seed"])
                return labels, TilePlan([one.part.tile for one in frontiers if one.part], cones), frontiers
        except _DAMAGE:
            refusal = "is damaged"
        raise InputError(f"cannot resume: the checkpoint {self.path} {refusal}; leave out --resume to start again")

    @property
    def is_worthwhile(self) -> bool:
        return self.clock.elapsed >= tuning.CHECKPOINT_SECONDS

    def offer(self, labels: np.ndarray, plan: TilePlan, frontiers: list[Frontier]) -> None:
        if self.clock.elapsed >= self._due:
            self.save(labels, plan, frontiers)

    def save(self, labels: np.ndarray, plan: TilePlan, frontiers: list[Frontier]) -> None:
        """Write the checkpoint. If that fails, as on a full disk, the last one stays and the search goes on."""
        started = self.clock.elapsed
        arrays = _Arrays()
        draft = self.path.with_name(f"{self.path.name}.part")
        try:
            entries = [_written(frontier, arrays) for frontier in frontiers]
            cones = [(_spans(window), cone and _spans(cone)) for window, cone in plan.cones]
            state = json.dumps(
                {
                    "format": FORMAT,
                    "revision": REVISION,
                    "seed": self.scan.algorithm.seed,
                    "question": self._question,
                    "frontiers": entries,
                    "cones": cones,
                }
            )
            with draft.open("wb") as file:
                save_arrays(file, state=np.frombuffer(state.encode(), np.uint8), labels=labels, **arrays.named)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path)
        except (OSError, MemoryError) as error:
            with suppress(OSError):
                draft.unlink()
            if not self._has_failed:
                logging.getLogger(__name__).warning("Going on without a new checkpoint: %s", one_line(error))
            self._has_failed = True
        self._due = self.clock.elapsed + max(
            tuning.CHECKPOINT_SECONDS, tuning.WORK_PER_SAVE * (self.clock.elapsed - started)
        )

    @cached_property
    def _question(self) -> dict[str, str | None]:
        """Digests of what was asked, by name, which a checkpoint must match to be resumed.

        One member at random identifies an affine set. A fill or a clip may show only at the ends of the ranges.
        """
        network = self.scan.network
        image = self.scan.image
        members = self.scan.input_set
        algorithm = self.scan.algorithm
        assert members
        support = members.support() if members.is_local else None
        point = np.random.RandomState(0).random_sample(members.parameters)  # the stream that NumPy keeps stable
        local = members.crop(support or (slice(0, 1),) * 3) if members.is_local else members
        points = [point] if members.affine else [point, np.zeros_like(point), np.ones_like(point)]
        region = None if self.scan.asked is None else _digest(np.packbits(self.scan.asked), self.scan.asked.shape)
        return {
            "region": region,
            "choice of --certificate": "on" if algorithm.certificate else None,
            "model": _digest(network.model.proto.SerializeToString(), network.key),
            "image": _digest(np.ascontiguousarray(image), (image.shape, image.dtype.str)),
            "perturbation": _digest(np.array([local.realise(one) for one in points]), (support, members.parameters)),
            "label rule": "regions" if network.labels and network.labels.regions else "largest",
            "method": f"{algorithm.method} {algorithm.relu} {algorithm.concat}",
        }


def is_outdated(path: Path) -> bool:
    """Whether a checkpoint is there, and was made by the rules of an earlier revision."""
    with suppress(*_DAMAGE), np.load(path) as stored:
        return json.loads(stored["state"].tobytes()).get("revision", 0) < REVISION
    return False


class _Arrays:
    """Collects the arrays of a checkpoint under names. Units share their questions, so each array is stored once."""

    def __init__(self) -> None:
        self.named: dict[str, Any] = {}
        self._names: dict[int, tuple[str, np.ndarray]] = {}

    def name(self, array: np.ndarray) -> str:
        """Store an array if it is new, and return its name. Indices are stored as differences, which compress well."""
        if id(array) not in self._names:
            self._names[id(array)] = (name := str(len(self._names))), array
            is_index = array.dtype.kind == "i"
            self.named[name] = np.diff(array, prepend=0).astype(np.int32) if is_index else array
        return self._names[id(array)][0]

    def record(self, item: Unit | Witness) -> dict[str, Any]:
        values = {field.name: getattr(item, field.name) for field in fields(item)}
        return {key: self.name(value) if isinstance(value, np.ndarray) else value for key, value in values.items()}


def _written(frontier: Frontier, arrays: _Arrays) -> dict[str, Any]:
    part = frontier.part
    assert part
    return {
        "tile": [_spans(window) for window in vars(part.tile).values()],
        "lost": None if part.lost is None else arrays.name(part.lost),
        "baseline": part.baseline,
        "cleanest": part.cleanest,
        "gaps": frontier.ledger.gaps,
        "ties": arrays.name(frontier.ledger.ties),
        "forecast": frontier.forecast and vars(frontier.forecast),
        "units": [arrays.record(unit) for unit in frontier.ledger.units],
        "witnesses": [arrays.record(witness) for witness in frontier.ledger.witnesses],
        "abandoned": arrays.name(frontier.ledger.abandoned),
        "replays": frontier.replays,
        "slack": frontier.slack,
        "error_probability": frontier.error_probability,
        "stages": frontier.stages,
        "generators": list(map(int, frontier.generators)),
        "advice": frontier.advice,
    }


def _read(entry: dict[str, Any], labels: np.ndarray, arrays: dict[str, np.ndarray]) -> Frontier:
    def array(name: str) -> np.ndarray:
        if arrays[name].dtype == np.int32:
            arrays[name] = arrays[name].cumsum(dtype=np.int64)
        return arrays[name]

    def values(record: dict[str, Any]) -> dict[str, Any]:
        return {key: array(value) if isinstance(value, str) else value for key, value in record.items()}

    tile = Tile(*map(_window, entry["tile"]))
    part = TilePart(
        tile, labels[tile.core], EACH, entry["lost"] and array(entry["lost"]), entry["baseline"], entry["cleanest"]
    )
    ledger = Ledger(part.labels.size, EACH, [Unit(**values(unit)) for unit in entry["units"]])
    ledger.abandoned = array(entry["abandoned"])
    ledger.gaps = [(low, high) for low, high in entry["gaps"]]
    ledger.ties = array(entry["ties"])
    for witness in entry["witnesses"]:
        ledger.witness(Witness(**values(witness)))
    frontier = Frontier(ledger, part)
    frontier.generators = tuple(entry["generators"])
    frontier.slack = entry["slack"]
    frontier.error_probability = entry["error_probability"]
    frontier.stages = entry["stages"]
    frontier.advice = entry["advice"]
    frontier.replays = entry["replays"]
    frontier.forecast = entry["forecast"] and ProofForecast(**entry["forecast"])
    return frontier


def _spans(window: Window) -> list[tuple[int, int]]:
    return [(int(span.start), int(span.stop)) for span in window]


def _window(spans: list[list[int]]) -> Window:
    z, y, x = (slice(*span) for span in spans)
    return z, y, x


def _digest(content: Any, details: object) -> str:
    digest = hashlib.sha256(content)
    digest.update(repr(details).encode())
    return digest.hexdigest()
