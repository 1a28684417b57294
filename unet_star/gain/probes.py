"""The two norms of the linear network `M` that takes `w` to `u`, from Gaussian probes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from unet_star import rounding, tuning
from unet_star.gain.network import LinearisedNetwork
from unet_star.gain.sectors.base import Sector
from unet_star.gain.weights import PortScales

Vector = dict[Sector, list[Tensor]]  # a value of all ports, or of all taps


def gaussian(like: Tensor, random: np.random.Generator, batch: int = 1) -> Tensor:
    """A batch of standard normal tensors with the shape and layout of `like`, by inverting the distribution function.

    Torch's own generator has only 32 bits of seed, and NumPy's takes as long as the convolutions, on one thread.
    """
    bits = random.bit_generator.random_raw(math.ceil(batch * like.numel() / 2)).view(np.int32)
    uniform = torch.from_numpy(bits).to(like).mul_((1 - 2.0**-24) / 2**31)  # strictly between -1 and 1
    return uniform.erfinv_().mul_(math.sqrt(2)).as_strided((batch, *like.shape[1:]), _strides(like))


def _strides(like: Tensor) -> tuple[int, ...]:
    return like.numel(), *torch.empty_like(like, device="meta").stride()[1:]


def length(vector: Vector) -> float:
    return math.sqrt(sum(float(part.square().sum()) for parts in vector.values() for part in parts))


@dataclass(frozen=True, eq=False)
class ProbeSquares:
    """The mean square over some random probes of each watched error, and of each output's error."""

    watched: Vector
    output: Tensor


def mean_squares(
    network: LinearisedNetwork, weights: PortScales, random: np.random.Generator, probes: int
) -> ProbeSquares:
    """Push Gaussian `probes` through the linear network, and return the mean square of each error.

    Each one's expectation is the squared 2-norm of that error's row.
    """
    watched: Vector = {}
    output = network.like

    def ports(sector: Sector) -> list[Tensor]:
        pairs = zip(sector.ports, weights.scales[sector].ports, strict=True)
        return [gaussian(like, random, batch).mul_(scale) for like, scale in pairs]

    def watch(sector: Sector, errors: list[Tensor], taps: list[Tensor]) -> None:
        squares = sector.squares(errors)
        if sector not in watched:
            watched[sector] = [torch.zeros_like(square[:1]) for square in squares]
        for total, square in zip(watched[sector], squares, strict=True):
            total.add_(square if batch == 1 else square.sum(0, keepdim=True), alpha=1 / probes)

    largest = max(math.prod(network.graph.shape(tensor)) for tensor in range(-1, len(network.graph.nodes)))
    most = max(tuning.PROBE_ENTRIES // largest, 1)
    for start in range(0, probes, most):
        batch = min(most, probes - start)
        output = output + network.forward(ports, watch, batch).square_().sum(0, keepdim=True) / probes
    return ProbeSquares(watched, output)


def row_factor(probes: int, rows: int, risk: float) -> float:
    """The factor by which root mean squares of `probes` bound the norms of all `rows`, except with probability `risk`.

    A mean of `m` squares of a Gaussian, or a sum of such means, is below the share `x` of its expectation with
    probability at most `(x exp(1 - x))^(m / 2)`, by Chernoff's bound. The rows' probabilities add up.
    """
    level = 2 * math.log(risk / max(rows, 1)) / probes
    logarithm = optimize.brentq(lambda log: log + 1 - math.exp(log) - level, level - 2, 0)
    return math.exp(-logarithm / 2) * (1 + rounding.probe_error(np.float32))


@dataclass(frozen=True)
class LanczosStep:
    """What one step of Lanczos bidiagonalisation contributes to the bound on the gain."""

    norm: float  # the new vector's length, before it is scaled to 1
    error: float  # the most by which rounding has moved its component along one fixed direction


def lanczos(network: LinearisedNetwork, weights: PortScales, random: np.random.Generator) -> Iterator[LanczosStep]:
    """Yield the steps of Golub and Kahan's recurrence `β' q' = S q - β q₋`, where `S` is `M` and `Mᵀ` in turn.

    The first step gives the length of the Gaussian start. Vectors are stored unscaled, and overwritten in place.
    """
    ports: Vector = {sector: [gaussian(like, random) for like in sector.ports] for sector in weights.scales}
    taps: Vector = {}
    norm = length(ports)
    earlier = 1.0
    largest: float
    yield LanczosStep(norm, 0.0)

    def feed(sector: Sector) -> list[Tensor]:
        scales = weights.scales[sector].ports if source is ports else weights.scales[sector].taps
        return [part * (scale / norm) for part, scale in zip(source[sector], scales, strict=True)]

    def gather(sector: Sector, parts: list[Tensor]) -> None:
        nonlocal largest
        scales = weights.scales[sector].taps if source is ports else weights.scales[sector].ports
        new = [part * scale for part, scale in zip(parts, scales, strict=True)]
        largest = max([largest, *(max(float(part.amax()), -float(part.amin())) for part in new if part.numel())])
        for part, old in zip(new, target.get(sector, []), strict=False):
            part.sub_(old, alpha=norm / earlier)
        target[sector] = new

    source, target = ports, taps
    while norm > 0:
        largest = 0.0
        if source is ports:
            network.forward(feed, lambda sector, _, parts: gather(sector, parts), to_output=False)
        else:
            network.backward(feed, gather)
        earlier, norm = norm, length(target)
        yield LanczosStep(norm, largest * rounding.probe_error(np.float32))
        source, target = target, source


def rules_out(gain: float, steps: list[LanczosStep], share: float) -> bool:
    """Whether Lanczos `steps` prove `|M| < gain`, given a start with at least `share` along the top singular vector.

    The components `c` of the unit vectors along the top singular pair obey `β' c' = |M| c - β c₋`, up to rounding.
    Were `|M| >= gain`, the ratios below would be lower bounds on `c' / c`. No component of a unit vector exceeds 1.
    This needs no orthogonality, which floating point would lose.
    """
    if steps[0].norm == 0:  # there are no ports
        return True
    component = share / steps[0].norm
    back = 0.0  # an upper bound on `β c₋ / c`
    for step in steps[1:]:
        growth = gain - back - step.error / component
        if not growth > 0:
            return False
        if growth * component > step.norm * (1 + rounding.probe_error(np.float32)):
            return True
        component *= growth / step.norm
        back = step.norm**2 / growth
    return False


def least_gain(steps: list[LanczosStep], share: float) -> float:
    """The least bound on `|M|`, in hundredths, that these Lanczos steps prove; 1 if they prove none below 1."""
    return next((gain for gain in np.arange(0.01, 1, 0.01).tolist() if rules_out(gain, steps, share)), 1.0)


def seen_gain(steps: list[LanczosStep]) -> float:
    """An estimate of `|M|` from below: the largest Ritz value of these Lanczos steps. It only guides effort."""
    norms = [step.norm for step in steps[1:]]
    return float(np.linalg.eigvalsh(np.diag(norms, -1))[-1]) if np.isfinite(norms).all() else math.inf


def certified_gain(
    network: LinearisedNetwork, weights: PortScales, random: np.random.Generator, risk: float, starts: int
) -> float:
    """An upper bound on the spectral norm `|M|` by Lanczos, wrong with probability at most `risk`. Useless from 1 up.

    A Gaussian's component along a fixed unit vector is below `share` with probability at most `share √(2 / π)`. The
    largest of the starts' bounds is wrong only if that happens to all of them. One start would need a share so small
    that rounding could cancel it.
    """
    share = risk ** (1 / starts) * math.sqrt(math.pi / 2)
    bound = 0.0
    for _ in range(starts):
        steps = []
        for step in lanczos(network, weights, random):
            steps.append(step)
            if (seen := seen_gain(steps)) > tuning.HOPELESS_GAIN:
                return max(seen, 1.0)
            if rules_out(max(bound, _worthwhile(seen)), steps, share) or len(steps) > tuning.MOST_LANCZOS_STEPS:
                break
        if (bound := max(bound, least_gain(steps, share))) >= 1:
            break
    return bound


def _worthwhile(seen: float) -> float:
    """The bound on the gain at which Lanczos should stop, given its estimate `seen`: a lower one costs too much."""
    return math.ceil(100 * (seen + tuning.GAIN_ROOM * (1 - seen))) / 100
