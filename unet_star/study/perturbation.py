"""The perturbations of one question, with the files that they name."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from specs import perturb
from specs.distribution import Distribution
from specs.geometry.words import MOTIONS
from specs.input_set import InputSet
from specs.own_code import Perturbation as PerturbationItem
from specs.own_code import as_perturbations, describe
from specs.perturbations import field_files, with_files
from unet_star.errors import InputError
from unet_star.files.scans.subject import Subject

Perturb = PerturbationItem | Sequence[PerturbationItem]
LARGE = 2**20  # voxels, beyond which a draw is kept in float32


def is_code(text: str) -> bool:
    """Whether a report's text stands for a step that was the user's own code."""
    return text.startswith(("Python ", "TorchIO ", "MONAI "))


def texts_of(steps: Sequence[PerturbationItem]) -> list[str]:
    """Steps as a report records them: without the folders of their files, and with a name in place of code."""
    return [describe(step) for step in _renamed(steps, _short_names(steps))]


@dataclass(frozen=True, eq=False)
class Perturbation:
    """Steps that apply in order. Their files are named without folders, and have been read into `fields`."""

    steps: Sequence[PerturbationItem]
    fields: dict[str, np.ndarray]

    @classmethod
    def on(cls, subject: Subject, perturb: Perturb) -> "Perturbation":
        steps = as_perturbations(perturb)
        names = _short_names(steps)
        return cls(_renamed(steps, names), {short: subject.read_field(name) for name, short in names.items()})

    @property
    def texts(self) -> list[str]:
        return [describe(step) for step in self.steps]

    @property
    def is_users_code(self) -> bool:
        return any(is_code(text) for text in self.texts)

    @property
    def moves(self) -> bool:
        return any(text.split()[0] in MOTIONS for text in self.texts if text.strip())

    def members(self, subject: Subject) -> InputSet:
        """The input set of a proof: every image that the steps can make from the subject's."""
        if self.is_users_code:
            raise InputError("a function or a transform can only be sampled, and a proof needs a text; assess takes it")
        return perturb(subject.image, self.texts, subject.spacing, self.fields.__getitem__)

    def distribution(self, subject: Subject) -> Distribution:
        """The distribution from which perturbed copies of the subject's image are drawn at random."""
        if any(isinstance(step, str) and is_code(step) for step in self.steps):
            raise InputError("the perturbation was the user's own code, which a result does not hold")
        image = subject.image
        axes = subject.placement.axes if subject.placement else None
        precision = np.float32 if image.size > LARGE and image.dtype != np.float64 else np.float64
        return Distribution(image, self.steps, subject.spacing, self.fields.__getitem__, axes, precision)


def _short_names(steps: Sequence[PerturbationItem]) -> dict[str, str]:
    texts = [step for step in steps if isinstance(step, str)]
    names = {file: PurePath(file).name for file in field_files(texts)}
    if len(set(names.values())) == len(names):
        return names
    return {file: f"{number}-{name}" for number, (file, name) in enumerate(names.items(), 1)}


def _renamed(steps: Sequence[PerturbationItem], names: dict[str, str]) -> list[PerturbationItem]:
    if all(file == name for file, name in names.items()):
        return list(steps)
    return [with_files([step], names)[0] if isinstance(step, str) else step for step in steps]
