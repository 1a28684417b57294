"""A clean image under a sequence of intensity steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from specs.errors import SpecError
from specs.filter_step import Blur, FilterStep
from specs.input_set import Enclosure, Fields, InputSet, Voxels
from specs.steps import ArtefactStep, FieldStep, VoxelStep
from specs.windows import Shape, Window, common, relocate, seen_from, shape_of, whole
from unet_star import rounding

MOST_PRODUCTS = 512  # the most products of two parameters, since each is a generator of the image's size


class IntensitySet(InputSet):
    """The images that a sequence of intensity steps makes of a clean one.

    The set is affine, with exact enclosures, unless a filter follows a step that varies: that multiplies their
    parameters.

    A parameter whose voxel a later step overwrites keeps its place and has no effect. A crop keeps the halo that its
    filters read, and its members are the `inner` part.
    """

    is_local = True

    def __init__(self, image: np.ndarray, steps: Sequence[ArtefactStep], inner: Window | None = None) -> None:
        self.image = image  # in its own dtype, since a float64 copy of 512³ voxels takes 1 GB
        self.steps = tuple(steps)
        self.inner = inner or whole(image.shape)
        self.shape = shape_of(len(image), self.inner)
        self.parameters = sum(step.parameters for step in steps)
        self._multiplies = [_multiplies(step, steps[:i]) for i, step in enumerate(steps)]
        self.affine = not any(self._multiplies)
        fields = products = 0
        for step, multiplies in zip(steps, self._multiplies, strict=True):
            if multiplies:
                products += (fields + products) * step.parameters
            fields += 0 if isinstance(step, VoxelStep) else step.parameters
        if products > MOST_PRODUCTS:
            raise SpecError(
                f"these perturbations multiply their parameters in {products:,} ways, and a proof takes at most "
                f"{MOST_PRODUCTS}; use fewer, or assess"
            )

    def realise(self, point: np.ndarray) -> np.ndarray:
        image = np.array(self.image, np.float64, order="C")
        for step, own in zip(self.steps, self._by_step(point), strict=True):
            step.apply(image, own)
        return np.ascontiguousarray(image[:, *self.inner])

    def enclose(self, low: np.ndarray, high: np.ndarray) -> Enclosure:
        """Enclose a box of parameters by expansion at its centre, with a variable for each product of parameters."""
        anchor = np.array(self.image, np.float64, order="C")
        deviations = _Deviations(self.image.shape)
        tolerance = 0.0
        parts = zip(self.steps, self._multiplies, self._by_step(low), self._by_step(high), strict=True)
        for step, multiplies, first, last in parts:
            if isinstance(step, FilterStep):  # a filter may cancel large values, whose rounding then stays
                tolerance = max(tolerance, rounding.FILTER_SHARE * max(anchor.max(), -anchor.min(), *abs(step.zero)))
                if multiplies:
                    deviations.filter(step, first, last)
            elif isinstance(step, VoxelStep) and step.overwrites:
                deviations.erase(step.overwritten)
            if step.parameters:
                deviations.terms.append(step.change(anchor, (last - first) / 2))
            step.apply(anchor, (first + last) / 2)
        return Enclosure(
            np.ascontiguousarray(anchor[:, *self.inner]), deviations.within(self.inner), tolerance=tolerance
        )

    def support(self) -> Window | None:
        """The bounding box of the voxels that can differ from the clean image."""
        windows = [window for step in self.steps if (window := step.support())]
        if not windows:
            return None
        z, y, x = (slice(min(a.start for a in axis), max(a.stop for a in axis)) for axis in zip(*windows, strict=True))
        shared = common((z, y, x), self.inner)
        return shared and seen_from(shared, self.inner)

    def crop(self, window: Window) -> "IntensitySet":
        """The same parameters on the image cut to a window. A variable outside it gets position 0 and radius 0."""
        spans = (range(own.start, own.stop)[span] for own, span in zip(self.inner, window, strict=True))
        z, y, x = (slice(span.start, span.stop) for span in spans)
        outer = z, y, x
        for step in self.steps:
            outer = step.sources(outer) if isinstance(step, FilterStep) else outer
        steps = [step.crop(outer) for step in self.steps]
        return IntensitySet(self.image[:, *outer], steps, seen_from((z, y, x), outer))

    def cleanest(self) -> float:
        (step,) = (step for step in self.steps if step.parameters)
        if isinstance(step, VoxelStep):
            start = step.base - step.overwrites * float(self.image.flat[step.index[0]])
            span = float(step.span[0])
        else:
            start = step.low
            span = step.high - step.low
        return min(max(-start / span, 0.0), 1.0) if span else 0.0

    def moving(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, bool), *(step.moving() for step in self.steps)])

    def _by_step(self, values: np.ndarray) -> Iterator[np.ndarray]:
        if len(values) != self.parameters:
            raise ValueError(f"the set has {self.parameters} parameters, not {len(values)}")
        start = 0
        for step in self.steps:
            yield values[start : start + step.parameters]
            start += step.parameters


def _multiplies(step: ArtefactStep, earlier: Sequence[ArtefactStep]) -> bool:
    """Whether `step` is a filter that changes the effect of the `earlier` steps' parameters.

    A blur leaves an offset alone.
    """
    if not isinstance(step, FilterStep):
        return False
    if isinstance(step.mixer, Blur) and all(isinstance(one, FieldStep) and one.is_uniform for one in earlier):
        return False
    return any(one.moves(step.channels) for one in earlier)


@dataclass(eq=False)
class _Deviations:
    """The generators and errors by which the steps so far can move the image away from its anchor."""

    shape: Shape
    terms: list[Voxels | Fields] = field(default_factory=list)  # the generators that belong to the parameters
    products: list[Fields] = field(default_factory=list)
    error: np.ndarray | None = None  # of each voxel alone: what filters make of one-voxel parameters

    def filter(self, step: FilterStep, low: np.ndarray, high: np.ndarray) -> None:
        born = []

        def carried(term: Fields) -> Fields:
            values, products = step.carry(term.dense(self.shape), low, high)
            born.append(products)
            return Fields(values)

        if voxels := tuple(term for term in self.terms if isinstance(term, Voxels)):
            error = 0.0 if self.error is None else self.error
            factor, added = step.carry_voxels(Enclosure(np.empty(self.shape), voxels).radius + error, low, high)
            self.error = abs(factor) * error + added
        self.terms = [
            Voxels(term.index, term.radius * factor.flat[term.index]) if isinstance(term, Voxels) else carried(term)
            for term in self.terms
        ]
        self.products = [carried(term) for term in self.products]
        if any(map(len, born)):
            self.products.append(Fields(np.concatenate(born)))

    def erase(self, positions: np.ndarray) -> None:
        for term in *self.terms, *self.products:
            if isinstance(term, Voxels):
                term.radius[np.isin(term.index, positions)] = 0
            else:
                index, inside = relocate(positions, self.shape, term.window)
                term.values.reshape(len(term.values), -1)[:, index[inside]] = 0
        if self.error is not None:
            self.error.flat[positions] = 0

    def within(self, window: Window) -> tuple[Voxels | Fields, ...]:
        terms = [*self.terms, *self.products]
        if window != whole(self.shape):
            terms = [self._cut(term, window) for term in terms]
        if self.error is not None and len(index := np.flatnonzero(error := self.error[:, *window])):
            terms.append(Voxels(index, error.flat[index]))
        return tuple(terms)

    def _cut(self, term: Voxels | Fields, window: Window) -> Voxels | Fields:
        if isinstance(term, Voxels):
            index, inside = relocate(term.index, self.shape, window)
            return Voxels(index, term.radius * inside)
        if not (shared := common(term.window, window)):
            return Fields(np.zeros((*term.values.shape[:2], 1, 1, 1)))
        z, y, x = (span.start for span in seen_from(shared, window))
        return Fields(np.ascontiguousarray(term.values[:, :, *seen_from(shared, term.window)]), (z, y, x))
