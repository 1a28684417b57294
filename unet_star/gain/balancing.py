"""A small convex model of how the bound depends on the weights, and its minimum. It only guides the pilot.

A term's factor `θ` multiplies what its port gives, and divides what its tap takes. Arrays have an entry for each term.
"""

from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from unet_star import tuning


@dataclass(frozen=True, eq=False)
class Mode:
    """A direction that the linear network `M` was seen to amplify by `gain`, under the log weights `at`.

    `taken` and `given` are each term's share of the squared lengths of the taps and of the ports' gradient.
    """

    gain: float
    taken: np.ndarray
    given: np.ndarray
    at: np.ndarray
    owners: np.ndarray  # each term's sector
    coupling: np.ndarray  # [sectors, sectors]: the share that flows from one to another, over both their totals

    def growth(self, logs: np.ndarray, stiffness: float = 1.0) -> tuple[float, np.ndarray]:
        """The log of the factor by which this mode's gain changes under the log weights `logs`, and its gradient."""
        change = stiffness * (logs - self.at)
        taken = self.taken * np.exp(-change)
        given = self.given * np.exp(change)
        taken_sums, given_sums = (np.bincount(self.owners, part) for part in (taken, given))
        given *= (self.coupling @ taken_sums)[self.owners]
        taken *= (given_sums @ self.coupling)[self.owners]
        total = given.sum()
        return float(np.log(total) / (2 * stiffness)), (given - taken) / (2 * total)


def causal_coupling(taken: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Estimate which share flows from each sector's ports to each later sector's taps, as `[sectors, sectors]`.

    `taken` and `given` are the sectors' shares of a mode. Each is assumed to take evenly from all earlier ones.
    """
    coupling = np.zeros((len(given), len(taken)))
    under_way = np.zeros(len(given))  # the share of each sector's outflow that no later sector has taken yet
    for sector, share in enumerate(taken):
        total = max(under_way @ given, share, 1e-30)
        coupling[:, sector] = under_way / total
        under_way *= 1 - share / total
        under_way[sector] = 1
    return coupling / max(given @ coupling @ taken, 1e-30)


def balanced(logs: np.ndarray, output: Mode, bulk: Mode | None, modes: list[Mode]) -> np.ndarray:
    """New log weights near `logs` that lower the outputs' error bound and the Frobenius norm, and limit the gain.

    `output` models that bound, `bulk` the Frobenius norm, and `modes` the gain. Power iteration shows one mode at a
    time, and a step that heeds only that one raises the previous one again.
    """

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = output.growth(point)
        if bulk:
            own, slope = bulk.growth(point)
            value += tuning.BULK_WEIGHT * own
            gradient += tuning.BULK_WEIGHT * slope
        if modes:
            growths, slopes = zip(*(mode.growth(point, tuning.MODE_STIFFNESS) for mode in modes), strict=True)
            excess = tuning.GAIN_POWER * (np.log([mode.gain / tuning.AIMED_GAIN for mode in modes]) + growths)
            # A soft maximum of the gains, under a penalty whose slope ends at `MOST_PUSH`.
            level = special.logsumexp(3 * excess) / 3 - np.log(tuning.MOST_PUSH / tuning.AIMED_PUSH)
            value += tuning.MOST_PUSH / tuning.GAIN_POWER * np.logaddexp(0, level)
            gradient += tuning.MOST_PUSH * special.expit(level) * (special.softmax(3 * excess) @ np.array(slopes))
        step = point - logs
        inertia = tuning.INERTIA / len(logs)
        return value + inertia * step @ step / 2, gradient + inertia * step

    bounds = optimize.Bounds(logs - tuning.LONGEST_MOVE, logs + tuning.LONGEST_MOVE)
    found = optimize.minimize(objective, logs, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxiter": 40}).x
    return found if np.isfinite(found).all() else logs
