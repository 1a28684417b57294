"""The unit of work, and what comes back from it. Both are picklable, so a unit can run anywhere."""

from dataclasses import dataclass, field

import numpy as np

from unet_star.properties.problem import Witness


@dataclass(frozen=True, eq=False)
class Unit:
    """A box of parameters, and the questions that are not yet refuted on it."""

    low: np.ndarray
    high: np.ndarray
    questions: np.ndarray  # ascending
    bound: float = -np.inf  # the parent's least bound; the lowest goes first, since witnesses hide there
    depth: int = 0
    precise: bool = False  # use float64 generators, because a call was close


@dataclass(eq=False)
class Outcome:
    """Every question of the unit that is in no child, and not abandoned, is refuted on its box or reached."""

    children: list[Unit] = field(default_factory=list)
    abandoned: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    witnesses: list[Witness] = field(default_factory=list)
    stages: dict[str, dict[str, float]] = field(default_factory=dict)
    generators: tuple[int, int] = (0, 0)  # of the first and the last star
    advice: str = ""
    interrupted: bool = False
