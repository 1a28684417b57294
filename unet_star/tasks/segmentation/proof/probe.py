"""What is known of a perturbation at one strength: from plain inferences, from the engine, or from a smaller set."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from unet_star.results import reports
from unet_star.search.outcomes import Verdict, VoxelVerdicts
from unet_star.study.limits import Limits, judge, worst_figures
from unet_star.study.perturbation import Perturbation
from unet_star.study.standings import of_proof
from unet_star.tasks.segmentation.proof.engine import StudyEngine, with_flips
from unet_star.tasks.segmentation.proof.sides import tighten

_OUTCOMES = {"passed": "proved", "failed": "refuted", "undecided": "undecided"}


class StrengthProbe:
    """What is proved and observed at one strength of a tolerance search.

    Only `observe` makes a voxel unstable, so each flip has been seen in onnxruntime on an image of this very set.
    """

    def __init__(self, engine: StudyEngine, strength: float, texts: list[str]) -> None:
        self.engine = engine
        self.strength = strength
        self.perturbation = Perturbation.on(engine.study.subject, texts)
        self.members = engine.members(self.perturbation)
        self.seen = engine.observations(self.members)
        self.is_analysed = False
        self.dice_floor = np.zeros(1 + engine.structures.parts)  # each structure's least Dice, as proved piece by piece
        self._proofs = VoxelVerdicts(
            labels=engine.reference,
            verdicts=np.full(engine.reference.shape, Verdict.UNKNOWN, np.uint8),
            witnesses=self.seen.witnesses,
            witness_of=self.seen.witness_of,
            status="timeout",
            initial_generators=self.members.parameters,
            final_generators=0,
            slack=0.0,
            seconds=0.0,
        )

    @property
    def found(self) -> VoxelVerdicts:
        return with_flips(self._proofs, self.seen)

    def observe(self, points: Iterable[np.ndarray]) -> None:
        for point in points:
            self.seen.run(point, partial(self.engine.labels_at, self.members))

    def learn(self, pieces: list[VoxelVerdicts], dice_floor: np.ndarray | float) -> None:
        """Record the verdicts that are proved on all `pieces`, which cover the set, and a Dice that all keep."""
        verdicts = self._proofs.verdicts
        for proof in Verdict.ROBUST, Verdict.MISCLASSIFIED:
            verdicts[np.logical_and.reduce([one.verdicts == proof for one in pieces])] = proof
        self._proofs = replace(
            self._proofs,
            verdicts=self.engine.where_reference_holds(verdicts),
            status="timeout" if any(piece.status == "timeout" for piece in pieces) else "complete",
            final_generators=max(piece.final_generators for piece in pieces),
            slack=max(piece.slack for piece in pieces),
            seconds=sum(piece.seconds for piece in pieces),
            advice=pieces[-1].advice,
        )
        self.is_analysed = True
        self.dice_floor = np.maximum(self.dice_floor, dice_floor)

    def judged(self, limits: Limits) -> reports.Probe:
        """Judge this strength against the limits, and return its entry in the report, with the Dice of the worst
        structure."""
        proved = self.engine.proved(self.members, self.found.verdicts, distances=False)
        observed = self.seen.stated()
        tighten(proved, self.dice_floor)
        standings = of_proof(proved, observed, self.engine.study.names)
        outcome, reason = judge(standings, limits)
        seen, bound = worst_figures(standings)["dice"]
        return {
            "strength": self.strength,
            "outcome": "undecided" if outcome == "passed" and not self.is_analysed else _OUTCOMES[outcome],
            "reason": reason,
            "analysed": self.is_analysed,
            "observed": observed,
            "fragility": proved["fragility"],
            "dice": [bound or 0.0, 1.0 if seen is None else seen],
        }

    def state(self) -> dict[str, Any]:
        """This strength's proofs and observations, for the journal from which `restore` reads them."""
        own = {key: getattr(self, key) for key in ("is_analysed", "dice_floor", "_proofs")}
        return {"probe": own, "seen": self.seen.state()}

    def restore(self, state: dict[str, Any]) -> None:
        vars(self).update(state["probe"])
        vars(self.seen).update(state["seen"])
