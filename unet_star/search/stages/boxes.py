"""Branch and bound on the few parameters of a tiny network with products or curves, thousands of boxes at a time."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from unet_star import rounding, tuning
from unet_star.bounds.affine_arithmetic import Forms, TinyNetwork, fits
from unet_star.properties import evidence
from unet_star.properties.outputs import OutputProblem
from unet_star.search.findings import Findings
from unet_star.search.stages.effort import Effort
from unet_star.search.stages.star import output_star
from unet_star.star import TensorStar


def applies(found: Findings) -> bool:
    """Whether `refute_on_boxes` suits this unit: output conditions on a tiny float32 network, over a few parameters.

    The stage's own sums are in float64, whose rounding only a float32 model's slack leaves room for.
    """
    problem = found.problem
    return (
        isinstance(problem, OutputProblem)
        and problem.input_set.affine
        and problem.network.precision == np.float32
        and not problem.algorithm.certificate
        and 0 < found.enclosure.variables == problem.input_set.parameters <= tuning.FEW_PARAMETERS
        and found.enclosure.matrix is None
        and fits(problem.graph)
    )


def refute_on_boxes(found: Findings) -> None:
    """Decide the open goals by branch and bound with affine arithmetic, giving each goal one batch of boxes in turn.

    The slack is that of the unit's star, which holds on all of its box.
    """
    problem = found.problem
    found.screen(star := output_star(found, Effort(2)))
    if found.is_settled:
        return
    goals = problem.goals(star, found.unit.low, found.unit.high, found.open)
    start = TensorStar.enclosing(found.enclosure)
    net = TinyNetwork(problem.network.graph, start.anchor.double(), start.generators.double())
    rows = torch.tensor(goals.condition.matrix @ net.output.numpy())
    # Our own rounding, as a share of the slack.
    own_rounding = rounding.GENERATOR_ULPS * np.finfo(np.float64).eps / np.finfo(np.float32).eps
    rows[:, 0] -= torch.tensor(goals.condition.limit + goals.slack * (1 + float(own_rounding)))
    searches = []
    for goal, (first, last) in enumerate(zip(goals.condition.starts, goals.condition.starts[1:], strict=False)):
        name = int(goals.questions[goal]), int(goals.slots[goal])
        if first < last:
            searches.append(_search(found, net, rows[first:last], torch.tensor(goals.slack[first:last]), name))
    while searches and not found.is_settled:
        found.clock.check()
        searches = [search for search in searches if next(search, False)]


def _search(found: Findings, net: TinyNetwork, rows: Tensor, slack: Tensor, name: tuple[int, int]) -> Iterator[bool]:
    """Branch depth first on one goal, yielding after each batch of boxes, and enter the proof if all are refuted.

    It gives up at a box that only the slack keeps open.
    """
    whole = rows.new_ones((net.parameters, 1))
    stack = [torch.stack([-whole, whole])]  # of `[2, parameters, boxes]`: their low and high ends
    batch = max(tuning.BOX_ENTRIES // (net.quantities * net.parameters), tuning.FEWEST_BOXES)
    splits = refuted = 0
    while stack:
        boxes = stack.pop()
        while stack and boxes.shape[2] < batch:
            boxes = torch.cat([stack.pop(), boxes], 2)
        stack += [boxes[..., :-batch]] if boxes.shape[2] > batch else []
        boxes = boxes[..., -batch:]
        forms = net.forms(*boxes).mixed(rows)
        highest = (forms.centre + slack[:, None]).amax(0)
        if highest.min() <= 0:
            found.falsify([boxes[..., highest.argmin()].mean(0).numpy()])
        is_open, kept, blame = _narrowed(forms, boxes)
        is_tied = is_open & (forms.error + forms.slopes.abs().sum(1) <= slack[:, None]).all(0)
        if found.is_settled or is_tied.any() or not (forms.centre + forms.error + forms.slopes.sum(1)).isfinite().all():
            return
        splits += int(is_open.sum())
        refuted += int((~is_open).sum())
        stack += [_halves(kept[..., is_open], blame[:, is_open])] if is_open.any() else []
        yield True
    question, slot = name
    found.prove(evidence.trees(np.array([question]), np.array([slot]), np.array([splits]), np.array([refuted])))


def _narrowed(forms: Forms, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A mask of the boxes that may meet the goal, each box shrunk around such points, and split scores by parameter.

    At such a point, no sum of the rows with shares of 0 or more is positive either. The plane under such a sum leaves
    each parameter only the values that the others, at their best, can make up for.
    """
    heights = forms.centre - forms.error
    shares = _best_shares(heights, forms.slopes)
    heights = torch.cat([heights, (shares * heights).sum(0, keepdim=True)])
    slopes = torch.cat([forms.slopes, (shares[:, None] * forms.slopes).sum(0, keepdim=True)])
    room = slopes.abs().sum(1) - heights
    # The width that is left, from the end where the plane is lowest.
    width = room[:, None] / slopes.abs().clamp(min=1e-300)
    low = torch.where(slopes < 0, 1 - width, -1).amax(0).clamp(min=-1)
    high = torch.where(slopes > 0, width - 1, 1).amin(0).clamp(max=1)
    is_refuted = (room < 0).any(0) | (low > high).any(0)
    kept = torch.stack([boxes[0].lerp(boxes[1], (end + 1) / 2) for end in (low, high)])
    blame = (shares[:, None] * (forms.blame + tuning.SLOPE_BLAME * forms.slopes.abs())).sum(0)
    return ~is_refuted, kept, blame * (high - low)


def _best_shares(heights: Tensor, slopes: Tensor) -> Tensor:
    """For each box, the weights `[rows, boxes]` of the mix of its two highest rows that has the best lower bound.

    The best mix is one row alone, or makes some slope cancel.
    """
    if len(heights) == 1:
        return torch.ones_like(heights)
    pair = (heights / slopes.abs().sum(1).clamp(min=1e-300)).topk(2, 0).indices
    first, second = slopes.gather(0, pair[:, None].expand(2, *slopes.shape[1:]))
    levels = heights.gather(0, pair)
    cancelling = (first / (first - second)).nan_to_num(0).clamp(0, 1)
    share = torch.cat([cancelling, torch.zeros_like(levels[:1]), torch.ones_like(levels[:1])])  # of the second
    least = levels[0].lerp(levels[1], share) - first.lerp(second, share[:, None]).abs().sum(1)
    best = share.gather(0, least.max(0, keepdim=True).indices)
    return torch.zeros_like(heights).scatter(0, pair, torch.cat([1 - best, best]))


def _halves(boxes: Tensor, blame: Tensor) -> Tensor:
    """Cut each box in two across the parameter with the largest `blame`, and return all the halves."""
    is_cut = torch.arange(len(blame))[:, None] == blame.max(0).indices
    low, high = boxes
    middle = (low + high) / 2
    below, above = torch.stack([low, middle.where(is_cut, high)]), torch.stack([middle.where(is_cut, low), high])
    return torch.stack([below, above], 3).flatten(2)
