"""The comparison of a computed receptive field with onnxruntime, which catches a halo that is too short."""

from collections.abc import Iterator
from contextlib import suppress
from math import ceil, floor
from weakref import WeakKeyDictionary

import numpy as np

from onnx_ops.building.variable import four
from onnx_ops.crops.receptive_field import ReceptiveField
from onnx_ops.errors import ModelError
from onnx_ops.network import Network, NetworkSource

WILD = 1000.0  # the size of the values put outside a receptive field, in standard deviations of the image
# The difference allowed, as a share of the largest score: at another size, sums may be taken in another order.
CROP_SHARE = 1e-4
# Voxels that the runs with outlying values may cover, for each axis; past it only three phases are tried.
PHASE_VOXELS = 2**17

_obstacles: WeakKeyDictionary[NetworkSource, dict[object, str | None]] = WeakKeyDictionary()


def halo_obstacle(network: Network, found: ReceptiveField) -> str | None:
    """Why tests in onnxruntime contradict the receptive field `found`, or None if they agree with it.

    The answer is cached. Sizes that differ by multiples of the alignment share one.
    """
    shape = network.graph.input_shape
    known = _obstacles.setdefault(network.model, {})
    key = network.key, found, shape[0], tuple(np.mod(shape[1:], found.alignment).tolist())
    if key not in known:
        faults = (_fault(network, found, axis - 1) for axis in network.model.free_axes(shape))
        known[key] = next(filter(None, faults), None)
    return known[key]


def _fault(network: Network, found: ReceptiveField, axis: int) -> str | None:
    """What is wrong with the receptive field along one spatial axis, tested at the first shape that the model takes."""
    for shape in _probe_shapes(network, found, axis):
        with suppress(ModelError):  # the crop is too thin for some layer
            if network.model.takes(four(shape), network.exposed[0]):
                fault = _Probe(network, found, axis, shape).fault()
                return fault and f"along {'zyx'[axis]}, onnxruntime {fault}"
    return f"along {'zyx'[axis]}, the halo cannot be tried in onnxruntime"


def _probe_shapes(network: Network, found: ReceptiveField, axis: int) -> Iterator[list[int]]:
    """Image shapes for the test along `axis`, from thin to thick across it.

    Along the axis each holds one receptive field, and one unit of alignment at each end.
    """
    channels, *lengths = network.graph.input_shape
    units = np.array(found.alignment)
    field = found.field[axis] + ceil(found.step[axis])
    along = (ceil(field / units[axis]) + 2) * units[axis] + lengths[axis] % units[axis]
    for doublings in range(max(lengths).bit_length() + 1):
        across = np.minimum(np.subtract(lengths, 1) % units + 1 + (2**doublings - 1) * units, lengths)
        yield [channels, *np.where(np.arange(3) == axis, along, across).tolist()]


class _Probe:
    """A random image and its scores, against which changed and cropped copies are compared.

    Both arrays have the axis under test first.
    """

    def __init__(self, network: Network, found: ReceptiveField, axis: int, shape: list[int]) -> None:
        self.network = network
        self.axis = axis + 1
        self.unit = found.alignment[axis]
        self.step = found.step[axis]
        self.before, self.after = found.before[axis], found.after[axis]
        self.random = np.random.default_rng(0)
        self.sized = dict[int, Network]()
        self.image = self.random.standard_normal(shape).swapaxes(0, self.axis)
        self.scores = self._run(self.image)

    def fault(self) -> str | None:
        """What onnxruntime does that the receptive field rules out, or None."""
        if not np.isfinite(self.scores).all():
            return "overflows on the probe for the halo"
        # How far an input reaches depends on its place within one period of the strides, and is furthest at the ends.
        phases = sorted(range(-((self.unit - 1) // 2), self.unit // 2 + 1), key=abs)
        if any(map(self._leaks, phases[: max(PHASE_VOXELS // self.image[:, 0].size, 3)])):
            return "reads voxels beyond the halo that the layers should need"
        if self._differs(self.unit, len(self.image)) or self._differs(0, len(self.image) - self.unit):
            return "gives a crop other scores than the whole volume"
        return None

    def _leaks(self, phase: int) -> bool:
        """Whether huge values outside the receptive field of some outputs change even one bit of those outputs."""
        start, stop = self.unit + phase, (len(self.image) // self.unit - 1) * self.unit + phase
        wild = WILD * self.random.standard_normal(self.image.shape)
        core = self._core(start, stop)
        wild[start:stop] = self.image[start:stop]
        return not np.array_equal(self._run(wild)[core], self.scores[core])

    def _differs(self, start: int, stop: int) -> bool:
        """Whether the crop from `start` to `stop` gives other scores than the whole image, where it should not."""
        core = self._core(start, stop)
        expected, seen = self.scores[core], self._run(self.image[start:stop])[core.start - int(start / self.step) :]
        if len(seen) < len(expected):
            return True
        return not np.abs(seen[: len(expected)] - expected).max(initial=0) <= CROP_SHARE * np.abs(self.scores).max()

    def _core(self, start: int, stop: int) -> slice:
        """The outputs whose inputs, as far as the image has them, all lie from `start` to `stop`."""
        first = ceil((start + self.before) / self.step) if start else 0
        end = floor((stop - 1 - self.after) / self.step) + 1 if stop < len(self.image) else len(self.scores)
        return slice(first, end)

    def _run(self, image: np.ndarray) -> np.ndarray:
        network = self.network
        volume = image.swapaxes(0, self.axis)
        if len(image) not in self.sized:
            self.sized[len(image)] = network.model.segmenter(volume.shape, network.threads, network.exposed[0])
        return self.sized[len(image)].run(volume).swapaxes(0, self.axis)
