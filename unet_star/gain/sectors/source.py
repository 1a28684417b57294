"""An input that is not linear in its parameter, as under a rotation."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from unet_star import tuning
from unet_star.gain.sectors.base import Defect, Sector, evened

Bend = Callable[[float, float], Tensor]  # how far each voxel may be from its chord between two positions


class SourceSector(Sector):
    """The sector of an input that is not linear in its parameter. Its error is its distance from the chord.

    The samples that `defects` takes are positions in the piece.
    """

    def __init__(self, bend: Bend) -> None:
        self.bend = bend
        steps = tuning.SURVEY_STEPS
        size = sum((bend(start, start + 1 / steps) for start in (0.5, 1 - 1 / steps)), bend(0, 1 / steps))
        self.ports = [size]
        self.slopes = []
        self.expected = [Defect(0, evened(size * steps**2 / 3, tuning.EVEN_SHARE), 2)]

    def visit(self, inputs: list[Tensor]) -> tuple[Tensor, Any]:
        raise NotImplementedError("the input is no layer")

    def freeze(self, pads: list[Tensor] | None, spare: float) -> None:
        """Do nothing, since the input's sector depends on no ranges."""

    def room(self) -> list[Tensor]:
        return []

    def defects(self, before: float, after: float) -> list[Tensor]:
        return [self.bend(before, after)]

    def read(self, errors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return [], []

    def write(self, errors: list[Tensor], ports: list[Tensor]) -> Tensor:
        return ports[0]

    def read_back(self, gradient: Tensor) -> list[Tensor]:
        return [gradient]

    def write_back(self, gradient: Tensor, taps: list[Tensor]) -> list[Tensor]:
        return []
