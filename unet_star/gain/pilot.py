"""Choosing pads and weights. Nothing here is trusted: fresh probes certify whatever it chooses."""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from unet_star import tuning
from unet_star.gain.balancing import Mode, balanced, causal_coupling
from unet_star.gain.network import LinearisedNetwork
from unet_star.gain.probes import Vector, gaussian, length, mean_squares
from unet_star.gain.sectors.base import Sector
from unet_star.gain.weights import PortScales


class Pilot:
    """Tunes the sectors' pads and weights to lower the bound on the outputs' errors, `rows × defect / √(1 - gain²)`.

    Its arrays have one entry for each *term*: a sector's slopes, then its defects, sector by sector.
    """

    def __init__(self, network: LinearisedNetwork, random: np.random.Generator) -> None:
        self.network = network
        self.random = random
        self.steps = float(tuning.FEWEST_STEPS)  # the number of steps that the sweep is expected to take
        self.sectors = list(network.sectors.values())
        self.gain = 0.0  # the estimate of the gain from power iteration
        self._modes: list[Mode] = []
        self._bulk: Mode | None = None
        self._vector: Vector = {}
        self._freeze({})
        self._orders = np.concatenate([[0] * len(s.slopes) + [one.order for one in s.expected] for s in self.sectors])
        counts = [len(sector.slopes) + len(sector.expected) for sector in self.sectors]
        self._owners = np.repeat(np.arange(len(counts)), counts)
        self._start_weights()

    def settle(self) -> bool:
        """Choose consistent pads, weights and a number of steps. False if the gain stays high or the steps too many."""
        self._balance(tuning.BARE_ROUNDS)
        rows = self._sketch(tuning.FIRST_SKETCHES)
        if load := self._load(rows):
            self.steps = max(min(self.steps_for(1 / load), tuning.MOST_STEPS / 2), self.steps)
        while self.steps <= tuning.MOST_STEPS and self.gain < tuning.HOPELESS_GAIN:
            assumed = self._load(rows) * self.defect(self.steps)
            self._pad(rows)
            rows = self._sketch(tuning.LATER_SKETCHES)
            found = self._load(rows) * self.defect(self.steps)
            if not found <= tuning.HOPELESS_GROWTH * max(assumed, 1):  # up to 1, pads are harmless
                return False
            if found <= tuning.PAD_GROWTH * assumed:
                self._pad(rows)
                if self.gain < tuning.USABLE_GAIN:
                    self._vector = {}
                    return True
                rows = self._sketch(tuning.FIRST_SKETCHES)
            self.steps *= 2
        return False

    def _sketch(self, probes: int) -> Vector:
        """Estimate the squared row norm of each watched error from a few `probes`."""
        return mean_squares(self.network, self.weights, self.random, probes).watched

    def _load(self, rows: Vector) -> float:
        """The largest ratio of a layer's mean pad to a harmless one, for mean squares `rows` and `|d| = 1`."""
        pairs = (pair for one, own in rows.items() for pair in zip(own, one.harmless_pads(), strict=False))
        ratios = [float(squares.sqrt().mean()) / harmless for squares, harmless in pairs if harmless]
        return tuning.PAD_FOR_A_DEFECT * float(np.max(ratios, initial=0))

    def _balance(self, rounds: int) -> None:
        """Run at least `rounds` of power iteration and reweighting, and more while the gain is too high."""
        for number in range(3 * rounds):
            self._iterate()
            if number + 1 >= rounds and self.gain < tuning.SETTLED_GAIN:
                return

    def _pad(self, rows: Vector) -> None:
        """Freeze the sectors again, with pads for the errors that mean squares `rows` predict. It empties `rows`."""
        load = self._load(rows) * self.defect(self.steps)
        spare = min(max(0.5 / (load or 1), 1), tuning.MOST_SPARE_PAD)  # harmless pads may as well allow longer steps
        size = tuning.PAD_FOR_A_DEFECT * self.defect(self.steps) * spare
        pads = {sector: [smoothed(part).sqrt_().mul_(size) for part in rows.pop(sector)] for sector in list(rows)}
        del self.weights
        self._freeze(pads)
        self._vector = {sector: sector.carried(parts) for sector, parts in self._vector.items()}
        self._modes = [replace(mode, gain=mode.gain * tuning.FORGETTING) for mode in self._modes]
        self._set(self._factors)
        self._measure_bulk()
        self._balance(tuning.PADDED_ROUNDS)

    def defect(self, steps: float) -> float:
        """The expected norm `|d|` of the interpolation's defects on one step, if the piece has so many `steps`."""
        return math.sqrt((self._defects(steps) / self._factors).sum())

    def steps_for(self, defect: float) -> float:
        """How many equal steps the piece needs for each to have this norm of its defects; infinity if none do."""
        if self.defect(1) <= defect:
            return 1.0
        if not self.defect(2.0**30) < defect:
            return math.inf
        return 2 ** optimize.brentq(lambda log: self.defect(2**log) - defect, 0, 30)

    def _iterate(self) -> None:
        """One round of power iteration on `MᵀM`, and a move of the weights."""
        if mode := self._round():
            older = self._modes[-tuning.KEPT_MODES :]
            self._modes = [*(replace(one, gain=one.gain * tuning.FORGETTING) for one in older), mode]
        self.gain = mode.gain if mode else 0.0
        self._move()

    def _freeze(self, pads: Vector) -> None:
        for sector in self.sectors:
            sector.freeze(pads.pop(sector, None), tuning.SPARE_RANGE / tuning.SURVEY_STEPS)
        self._sizes = np.concatenate(
            [[0] * len(sector.slopes) + [float(one.size.sum()) for one in sector.expected] for sector in self.sectors]
        )
        effects = self._on_outputs()
        self._effects = effects + tuning.FAINT * effects.sum() + 1e-30

    def _defects(self, steps: float) -> np.ndarray:
        """Each term's part of `|d|²`, at a factor of 1."""
        return self._sizes * steps ** (-2.0 * self._orders)

    def _start_weights(self) -> None:
        """Set the first weights: the best for each defect without feedback, and as much effect for the slopes."""
        defects = np.sqrt(self._defects(self.steps) / self._effects)
        total = defects @ self._effects or 1.0
        floor = tuning.FAINT * total / self._effects
        self._set(defects + floor)
        slopes = np.sqrt(self._forward(self._noise())[0] / self._effects)
        self._set(defects + floor + slopes * (total / (slopes @ self._effects or 1.0)))
        for _ in range(tuning.BULK_ROUNDS):
            self._measure_bulk()
            self._move()

    def _set(self, factors: np.ndarray) -> None:
        """Set the weights to a multiple of `factors` that makes `|d|` about 1. `M` is the same for any multiple."""
        self._factors = (factors * ((self._defects(self.steps) / factors).sum() or 1.0)).clip(1e-24, 1e24)
        self.weights = PortScales({one: self._factors[self._owners == at] for at, one in enumerate(self.sectors)})

    def _move(self) -> None:
        """Take one optimisation step on the weights, which lowers the outputs' bound and limits the gain."""
        if output := self._mode(self._defects(self.steps), self._effects, is_causal=False):
            self._set(np.exp(balanced(np.log(self._factors), output, self._bulk, self._modes)))

    def _mode(self, taken: np.ndarray, given: np.ndarray, is_causal: bool = True) -> Mode | None:
        """The mode in which each term has these squared lengths at a factor of 1; None if zero or infinite."""
        taken = taken / self._factors
        given = given * self._factors
        if not (0 < taken.sum() < math.inf and 0 < given.sum() < math.inf):
            return None
        gain = math.sqrt(given.sum() / taken.sum())
        taken /= taken.sum()
        given /= given.sum()
        coupling = np.ones((len(self.sectors),) * 2)
        if is_causal:
            coupling = causal_coupling(np.bincount(self._owners, taken), np.bincount(self._owners, given))
        return Mode(gain, taken, given, np.log(self._factors), self._owners, coupling)

    def _noise(self) -> Vector:
        return {sector: [gaussian(like, self.random) for like in sector.ports] for sector in self.sectors}

    def _measure_bulk(self) -> None:
        """Estimate the Frobenius norm of `M`, and each term's share in it, by one random probe each way."""
        taken, left = self._forward(self._noise())
        left = {sector: [gaussian(part, self.random) for part in left.pop(sector)] for sector in list(left)}
        given, vector = self._backward(left)
        self._vector = self._vector or vector
        self._bulk = self._mode(taken, given)

    def _round(self) -> Mode | None:
        """Apply `MᵀM` once to the iterated vector, with some noise added, and return the mode that this shows."""
        norm = length(self._vector) or 1.0
        for part in (part for parts in self._vector.values() for part in parts):
            part /= norm
            if 0 < part.numel() <= tuning.STIRRED_ENTRIES:  # so that another direction can take the lead
                part.add_(gaussian(part, self.random), alpha=tuning.STIR / math.sqrt(part.numel() * len(self.sectors)))
        taken, left = self._forward(self._vector)
        given, self._vector = self._backward(left)
        return self._mode(taken, given)

    def _forward(self, vector: Vector) -> tuple[np.ndarray, Vector]:
        """Apply `M` to `vector`, emptying it. Returns each term's part of `|u|²` at a factor of 1, and the taps `u`."""
        scales = self.weights.scales
        taken = {sector: [0.0] * (len(sector.slopes) + len(sector.expected)) for sector in self.sectors}
        left: Vector = {}

        def ports(sector: Sector) -> list[Tensor]:
            return [part.mul_(scale) for part, scale in zip(vector.pop(sector), scales[sector].ports, strict=True)]

        def watch(sector: Sector, errors: list[Tensor], taps: list[Tensor]) -> None:
            squares = _summed(taps, {slope.tap: slope.radius for slope in sector.slopes})
            for number, slope in enumerate(sector.slopes):
                taken[sector][number] = float((squares[slope.tap] * slope.radius / slope.balance).sum())
            left[sector] = [tap * scale for tap, scale in zip(taps, scales[sector].taps, strict=True)]

        self.network.forward(ports, watch, to_output=False)
        return np.concatenate(list(taken.values())), left

    def _backward(self, left: Vector) -> tuple[np.ndarray, Vector]:
        """Apply `Mᵀ` to `u = left`, emptying it. Returns each term's part of `|Mᵀu|²` at a factor of 1, and `Mᵀu`."""
        scales = self.weights.scales
        given = {}
        vector: Vector = {}

        def taps(sector: Sector) -> list[Tensor]:
            return [part.mul_(scale) for part, scale in zip(left.pop(sector), scales[sector].taps, strict=True)]

        def watch(sector: Sector, parts: list[Tensor]) -> None:
            given[sector] = _given(sector, parts)
            vector[sector] = [part * scale for part, scale in zip(parts, scales[sector].ports, strict=True)]

        self.network.backward(taps, watch)
        return np.concatenate([given[sector] for sector in self.sectors]), vector

    def _on_outputs(self) -> np.ndarray:
        """For each term, the mean square that a factor of 1 adds to the outputs' rows."""
        effects = {}
        like = self.network.zeros(self.network.graph.output)

        def no_taps(sector: Sector) -> list[Tensor]:
            return [like.new_zeros(())] * len({slope.tap for slope in sector.slopes})

        def watch(sector: Sector, ports: list[Tensor]) -> None:
            effects[sector] = _given(sector, ports)

        self.network.backward(no_taps, watch, gaussian(like, self.random))
        return np.concatenate([effects[sector] for sector in self.sectors]) / like.numel()


def smoothed(squares: Tensor) -> Tensor:
    """Noisy mean squares from few probes, each raised to at least its channel's mean times its voxel's factor."""
    if squares.dim() != 5:  # one value for each group of a normalisation
        return squares + tuning.EVEN_SHARE * squares.mean()
    channels = squares.mean((2, 3, 4), keepdim=True)
    voxels = (squares / channels.clamp(min=1e-37)).mean(1, keepdim=True)
    return torch.maximum(squares, squares.sign().mul_(channels).mul_(voxels))


def _given(sector: Sector, ports: list[Tensor]) -> list[float]:
    """Each term's part of the squared length of a gradient of `w`, at a factor of 1."""
    squares = _summed(ports, {one.port: one.size for one in sector.expected})
    slopes = [float((squares[one.port] * one.radius * one.balance).sum()) for one in sector.slopes]
    return slopes + [float((squares[one.port] * one.size).sum()) for one in sector.expected]


def _summed(parts: list[Tensor], groups: dict[int, Tensor]) -> dict[int, Tensor]:
    """The squares of the `parts` that `groups` names, summed down to the shape of that group's weights."""
    return {place: parts[place].square().sum_to_size(like.shape) for place, like in groups.items()}
