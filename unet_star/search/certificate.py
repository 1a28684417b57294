"""The hints with which `star_check` can redo a unit's proofs. docs/certificates.md has their format."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from star_check.certificate import FORMAT, TREE, UNIT
from star_check.crossings import PLAIN, Record
from unet_star.bounds.lagrangian import Bound, Multipliers
from unet_star.bounds.relaxation import Domains, Relaxation
from unet_star.properties.goals import Goals
from unet_star.properties.problem import Problem
from unet_star.star.predicate import Predicate

NAMELESS = -1  # a variable that is neither a parameter nor a crossing with a row


@dataclass(eq=False)
class Hints:
    """What a certificate records of one unit: its box, its neurons' ranges, and a proof tree for each refuted goal.

    Each hint is noted before the proof that rests on it.
    """

    unit: Record
    trees: list[Record] = field(default_factory=list)

    @staticmethod
    def of(problem: Problem, low: np.ndarray, high: np.ndarray, predicate: Predicate) -> "Hints":
        names = variable_names(problem, predicate)
        blocks = predicate.crossings
        ranges = [(names[one.span], _array(one.lower), _array(one.upper)) for one in blocks]
        neurons, lower, upper = map(np.concatenate, zip((names[:0], low[:0], low[:0]), *ranges, strict=True))
        return Hints({"low": low, "high": high, "neurons": neurons, "lower": lower, "upper": upper})

    def note_roots(self, problem: Problem, net: Relaxation, goals: Goals, bound: Bound) -> None:
        """Record a proof tree of a single leaf for each goal that the last step of a dual ascent refuted."""
        names = variable_names(problem, net.predicate)
        slopes, shares = _array(bound.multipliers.slopes[:, 0]), _array(bound.multipliers.shares[:, 0])
        matters = _array(net.is_crossing & (bound.cost[:, 0] != 0))
        for goal in np.flatnonzero(_array(bound.last[0] > 0)):
            tree = Tree(names, np.flatnonzero(matters[:, goal]))
            tree.add_leaves(np.zeros(1), slopes[:, goal, None], 0 * slopes[:, goal, None], shares[:, goal, None])
            self.trees.append(tree.record(problem, PLAIN, goals.outputs[goal]))


class Tree:
    """One goal's branching tree, for a certificate. The root is node 0, and siblings have consecutive numbers."""

    def __init__(self, names: np.ndarray, columns: np.ndarray) -> None:
        self.names = names
        self.columns = columns  # the variables with multipliers
        self.size = 1
        self._splits: list[tuple[np.ndarray, ...]] = []
        self._leaves: list[tuple[np.ndarray, ...]] = []

    @property
    def nbytes(self) -> int:
        """About the memory that the leaves will take. A limit on it also keeps node numbers exact in float32."""
        return self.size * (8 * len(self.columns) + 2000)

    @staticmethod
    def on(problem: Problem, net: Relaxation) -> "Tree":
        return Tree(variable_names(problem, net.predicate), np.flatnonzero(_array(net.is_crossing)))

    def split(self, nodes: np.ndarray, variables: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Record that each of `nodes` is split on its variable at its place, and return the numbers of the children."""
        children = self.size + np.arange(2 * len(nodes))
        self.size += len(children)
        self._splits.append((nodes.astype(int), children[::2], self.names[variables.astype(int)], places))
        return children

    def add_leaves(self, nodes: np.ndarray, slopes: np.ndarray, pushes: np.ndarray, shares: np.ndarray) -> None:
        """Record `nodes` as refuted leaves, with the multipliers that refute them in a column for each."""
        self._leaves.append((nodes.astype(int), slopes[self.columns].T, pushes[self.columns].T, shares.T))

    def close(self, nodes: Tensor, net: Relaxation, domains: Domains, last: Multipliers, which: Tensor) -> None:
        """Record the domains in the mask `which` as leaves that the multipliers `last` refute."""
        domains = domains[which]
        assert domains.side is not None
        slopes, splits, _, shares = (tensor[:, which, 0] for tensor in last.tensors())
        slopes = torch.where(net.unstable(domains), slopes, domains.upper > 0)
        self.add_leaves(*map(_array, (nodes[which], slopes, splits * domains.side, shares)))

    def record(self, problem: Problem, kind: int, outputs: np.ndarray) -> Record:
        """The tree as a certificate's record, for the goal whose rows add and subtract these `outputs`."""
        children = np.zeros(self.size, int)
        splits = np.zeros(self.size, int)
        places = np.zeros(self.size)
        for nodes, first, variables, at in self._splits:
            children[nodes] = first
            splits[nodes] = variables
            places[nodes] = at
        leaves, slopes, pushes, shares = map(np.concatenate, zip(*self._leaves, strict=True))
        children[leaves] = -np.arange(len(leaves))
        plus, minus = np.where(outputs < 0, -1, problem.output_names(outputs.clip(0))).T
        multipliers = {"slopes": slopes, "pushes": pushes, "shares": shares}
        return {
            **{"kind": np.array([kind]), "plus": plus, "minus": minus, "variables": self.names[self.columns]},
            **{"children": children, "splits": splits, "places": places},
            **{name: np.nan_to_num(one.astype(np.float32).ravel(), posinf=0) for name, one in multipliers.items()},
        }


def variable_names(problem: Problem, predicate: Predicate) -> np.ndarray:
    names = np.arange(predicate.variables)
    names[problem.input_set.parameters :] = NAMELESS
    for block in predicate.crossings:
        assert block.node is not None and block.neurons is not None
        names[block.span] = problem.neuron_names(block.node, _array(block.neurons))
    return names


def packed(hints: Iterable[Hints]) -> dict[str, np.ndarray]:
    """The hints of all units, concatenated into the named arrays of `certificate.npz`."""
    hints = list(hints)
    arrays = {"format": np.array(FORMAT)}
    trees = [tree | {"unit": np.array([number])} for number, one in enumerate(hints) for tree in one.trees]
    for fields, records in (UNIT, [one.unit for one in hints]), (TREE, trees):
        for name, kind in fields.items():
            parts = [record[name] for record in records]
            arrays[name] = np.concatenate([np.zeros(0, f"{kind}4"), *parts])
            arrays[f"{name}_ends"] = np.cumsum([len(part) for part in parts], dtype=np.int64)
    return arrays


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True)
