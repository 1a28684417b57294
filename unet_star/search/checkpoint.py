"""A search's state on disk. It is a `.npz` of plain arrays, whose CRCs show any damage."""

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

from specs.affine_set import AffineSet
from unet_star.clock import Clock
from unet_star.errors import InputError, one_line
from unet_star.properties.problem import Baseline, Witness
from unet_star.search.frontier import Frontier
from unet_star.search.part import Part
from unet_star.search.unit import Unit
from unet_star.tiling.scan import Scan
from unet_star.tiling.tiles import Tile

FORMAT = 1
FIRST_SECONDS = 2.0  # a shorter run that finishes writes nothing
WORK_PER_SAVE = 30  # seconds of work for each second of writing
_DAMAGE = ValueError, LookupError, TypeError, EOFError, RuntimeError, OSError, zipfile.BadZipFile, zlib.error


class Checkpoint:
    def __init__(self, path: Path, scan: Scan, clock: Clock) -> None:
        self.path, self.scan, self.clock = path, scan, clock
        self._due, self._has_failed = FIRST_SECONDS, False

    def load(self) -> tuple[np.ndarray, list[Frontier]] | None:
        """The reference labels and the frontiers, if the file exists. It must be about the same question."""
        if not self.path.exists():
            return None
        try:
            with np.load(self.path) as stored:
                arrays = {name: stored[name] for name in stored}
            state = json.loads(arrays["state"].tobytes())
            if state["format"] != FORMAT:
                refusal = f"has format {state['format']!r}, and this version of unet-star reads {FORMAT}"
            elif changes := [name for name, digest in self._question.items() if state["question"][name] != digest]:
                refusal = f"was made with another {changes[0]}"
            else:
                labels = arrays["labels"]
                return labels, [_read(entry, labels, arrays) for entry in state["frontiers"]]
        except _DAMAGE:
            refusal = "is damaged"
        raise InputError(f"cannot resume: the checkpoint {self.path} {refusal}; leave out --resume to start again")

    @property
    def is_worthwhile(self) -> bool:
        return self.clock.elapsed >= FIRST_SECONDS

    def offer(self, labels: np.ndarray, frontiers: list[Frontier]) -> None:
        if self.clock.elapsed >= self._due:
            self.save(labels, frontiers)

    def save(self, labels: np.ndarray, frontiers: list[Frontier]) -> None:
        """If that fails, as on a full disk, the last checkpoint stays and the search goes on."""
        started, arrays = self.clock.elapsed, _Arrays()
        entries = [_written(frontier, arrays) for frontier in frontiers]
        state = json.dumps({"format": FORMAT, "question": self._question, "frontiers": entries}).encode()
        draft = self.path.with_name(f"{self.path.name}.part")
        try:
            with draft.open("wb") as file:
                np.savez_compressed(file, state=np.frombuffer(state, np.uint8), labels=labels, **arrays.named)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path)
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            if not self._has_failed:
                logging.getLogger(__name__).warning("Going on without a new checkpoint: %s", one_line(error))
            self._has_failed = True
        self._due = self.clock.elapsed + max(FIRST_SECONDS, WORK_PER_SAVE * (self.clock.elapsed - started))

    @cached_property
    def _question(self) -> dict[str, str]:
        """One member at random identifies an affine set. A fill or a clip may show only at the ends of the ranges."""
        network, image, members, options = self.scan.network, self.scan.image, self.scan.input_set, self.scan.options
        assert members
        support = members.support() if isinstance(members, AffineSet) else None
        point = np.random.RandomState(0).random_sample(members.parameters)  # the stream that NumPy keeps stable
        local = members.crop(support or (slice(0, 1),) * 3) if isinstance(members, AffineSet) else members
        points = [point] if members.affine else [point, np.zeros_like(point), np.ones_like(point)]
        return {
            "model": _digest(network.model.proto.SerializeToString(), network.key),
            "image": _digest(np.ascontiguousarray(image), (image.shape, image.dtype.str)),
            "perturbation": _digest(np.array([local.realise(one) for one in points]), (support, members.parameters)),
            "method": f"{options.method} {options.relu} {options.concat}",
        }


class _Arrays:
    """Names the arrays of a state. Units share their questions, so each array is stored once."""

    def __init__(self) -> None:
        self.named: dict[str, Any] = {}
        self._names: dict[int, tuple[str, np.ndarray]] = {}

    def name(self, array: np.ndarray) -> str:
        """Ascending positions become their differences, which compress to nearly nothing."""
        if id(array) not in self._names:
            self._names[id(array)] = (name := str(len(self._names))), array
            is_index = array.dtype.kind == "i"
            self.named[name] = np.diff(array, prepend=0).astype(np.int32) if is_index else array
        return self._names[id(array)][0]

    def record(self, item: Unit | Witness | Baseline) -> dict[str, Any]:
        values = {field.name: getattr(item, field.name) for field in fields(item)}
        return {key: self.name(value) if isinstance(value, np.ndarray) else value for key, value in values.items()}


def _written(frontier: Frontier, arrays: _Arrays) -> dict[str, Any]:
    part = frontier.part
    assert part
    return {
        "tile": [[(span.start, span.stop) for span in window] for window in vars(part.tile).values()],
        "baseline": part.baseline and arrays.record(part.baseline),
        "units": [arrays.record(unit) for unit in frontier.units],
        "witnesses": [arrays.record(witness) for witness in frontier.witnesses],
        "abandoned": arrays.name(frontier.abandoned),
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

    tile = Tile(*((slice(*z), slice(*y), slice(*x)) for z, y, x in entry["tile"]))
    part = Part(tile, labels[tile.core])
    if entry["baseline"]:
        part = replace(part, baseline=Baseline(**values(entry["baseline"])))
    frontier = Frontier(part.labels.size, None, [Unit(**values(unit)) for unit in entry["units"]], part)
    frontier.note(Witness(**values(witness)) for witness in entry["witnesses"])
    frontier.abandoned, frontier.generators = array(entry["abandoned"]), tuple(entry["generators"])
    frontier.stages, frontier.advice = entry["stages"], entry["advice"]
    return frontier


def _digest(content: Any, details: object) -> str:
    digest = hashlib.sha256(content)
    digest.update(repr(details).encode())
    return digest.hexdigest()
