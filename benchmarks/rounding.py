"""The slack beside onnxruntime's real error, on every network of the data. Prints a Markdown table.

    python benchmarks/rounding.py kidney acasxu

The slack is that of one star over a whole set. The error is onnxruntime's difference from a float64 pass, at corners
and inner points of that set. Exits with 1 if an error passes its slack.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from measuring import (
    Table,
    new_parser,
    print_table,
    read_rows,
)
from scipy import sparse

from onnx_ops import ModelError, Network, load_model
from specs import SpecError, perturb
from specs.conditions import AnyOf
from specs.input_set import InputSet
from specs.vnnlib import Property, read_spec
from specs.vnnlib.constraints import region_of
from unet_star.clock import Clock, OutOfTime
from unet_star.errors import NoEnclosure
from unet_star.options import Algorithm, Resources
from unet_star.properties.outputs import OutputProblem
from unet_star.search.falsify.sampling import members
from unet_star.search.findings import Findings
from unet_star.search.stages.effort import efforts
from unet_star.search.stages.star import output_star
from unet_star.search.unit import Unit
from unet_star.star.passes import value
from unet_star.tasks.competition.queries.binding import bind
from unet_star.tasks.competition.queries.judge import Judge
from unet_star.tasks.competition.queries.query import open_query

import torch  # isort: skip  (after unet_star, whose settings come first)

Case = Callable[[], tuple[Network, InputSet]]
SHARES = (1, 1e-2, 1e-4, 0)  # of each parameter's range: the widest that is affordable is taken
MOST_KINKS, LARGE = 600, 2**17  # between a box's ends; voxels of an input that gets a set of one point
IMAGES = {"mnist": "mnist_test_200", "fashion": "fashion_test_200", "cifar": "cifar_test_100"}


def segmentation(model: Path, image: np.ndarray, text: str) -> tuple[Network, InputSet]:
    image = image.reshape(-1, *image.shape[-3:]).astype(np.float32)
    return load_model(model).segmenter(image.shape), perturb(image, [text])


def classification(model: Path) -> tuple[Network, InputSet]:
    network, name = load_model(model).function(), next(IMAGES[key] for key in IMAGES if key in model.stem)
    image = np.load(model.with_name(f"{name}.npz"))["images"][0]
    image = (image / (255 if image.dtype == np.uint8 else 1)).reshape(network.graph.input_shape).astype(np.float32)
    return network, perturb(image, ["rotation degrees=1"])


def competition(model: Path, spec: Path) -> tuple[Network, InputSet]:
    claim = read_spec(spec)
    assert isinstance(claim, Property), "the competition has no extended specs"
    judge = Judge(bind(model, claim), claim, 1)
    query, region = open_query(judge), region_of(claim.input_atoms(claim.cases()[0]), claim.input_name)
    assert region, "the first case has no input"
    return query.network, query.input_set(region)


def cases(data: Path) -> Iterator[tuple[str, Case]]:
    for model in sorted(data.glob("kidney/models/*.onnx")):
        image = np.load(data / f"kidney/volumes/kits0_{'128' if '128' in model.stem else '32'}.npy")
        yield f"kidney/{model.stem}", partial(segmentation, model, image, "beam-hardening low=0 high=5")
    for model in sorted(data.glob("third-party/*.onnx")):
        image = np.load(model.with_name(f"{model.stem}_input.npy"))
        yield f"third-party/{model.stem}", partial(segmentation, model, image, "beam-hardening low=0 high=0.02")
    for model in sorted(data.glob("geometric/*.onnx")):
        yield f"geometric/{model.stem}", partial(classification, model)
    specs, folder = dict[str, str](), data / "vnncomp"
    for name in ("instances.csv", "wider.csv"):
        specs = {row["onnx"]: row["vnnlib"] for row in read_rows(folder / name)} | specs
    for name, spec in sorted(specs.items()):
        yield f"vnncomp/{name.partition('.onnx')[0]}", partial(competition, folder / name, folder / spec)


def slack_of(problem: OutputProblem, seconds: float) -> tuple[float, Unit, np.ndarray]:
    """A share of the set about its centre, that box, and the slack of its star."""
    is_large = np.prod(problem.graph.input_shape) > LARGE
    for share in SHARES[-1:] if is_large else SHARES:
        unit = Unit(problem.centre - share / 2, problem.centre + share / 2, np.arange(1))
        if share and problem.kinks(unit.low, unit.high).count > MOST_KINKS:
            continue
        found = Findings(problem, unit, Clock(seconds if share else np.inf))
        try:
            return share, unit, output_star(found, efforts(problem, found.enclosure)[0]).slack().numpy()
        except (NoEnclosure, OutOfTime):
            continue
    raise NoEnclosure("even one point gets no star")


def any_output(network: Network, input_set: InputSet, memory: float) -> OutputProblem:
    """A problem whose condition reads no output, so that its star is the network's own."""
    anything = AnyOf(sparse.csr_array((0, 1)), np.zeros(0), np.zeros(2, np.int64))
    return OutputProblem(network, input_set, Algorithm(), Resources(workers=1, memory=memory), anything)


def least_factor(slack: np.ndarray, errors: np.ndarray) -> float:
    return float((slack[errors > 0] / errors[errors > 0]).min(initial=np.inf))


def measure(network: Network, input_set: InputSet, arguments: argparse.Namespace) -> tuple[list[object], float]:
    """The cells of a network's details, and its least safety factor."""
    problem = any_output(network, input_set, arguments.memory)
    share, unit, slack = slack_of(problem, arguments.star_seconds)
    errors, count, until = np.zeros_like(slack), 0, time.process_time() + arguments.member_seconds
    for scaled in members(input_set.parameters, arguments.members if share else 1):
        image = input_set.realise(unit.low + (scaled + 1) / 2 * (unit.high - unit.low))
        errors = np.maximum(errors, abs(network.run(image) - value(network.graph, torch.tensor(image)).numpy()))
        if (count := count + 1) >= 2 and time.process_time() > until:
            break
    details = [f"{share:g}", count, f"{errors.max():.1e}", f"{slack.flat[errors.argmax()]:.1e}"]
    return details, least_factor(slack, errors)


def table(arguments: argparse.Namespace, factors: list[float]) -> Table:
    details = "Share of the set", "Members", "Largest error", "Slack there"
    yield "Network", *(details if arguments.details else ()), "Least factor"
    for name, case in cases(arguments.data):
        if not arguments.names or any(part in name for part in arguments.names):
            try:
                cells, factor = measure(*case(), arguments)
            except (ModelError, SpecError, NoEnclosure) as error:
                print(f"{name} is left out: {error}", file=sys.stderr)
                continue
            factors.append(factor)
            yield f"`{name}`", *(cells if arguments.details else ()), f"{factor:,.0f}"


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("names", nargs="*", help="only the networks whose name holds one of these")
    parser.add_argument("--details", action="store_true", help="more columns")
    parser.add_argument("--members", type=int, default=200, help="at most, for each network")
    parser.add_argument("--member-seconds", type=float, default=1, help="of CPU time, for one network's members")
    parser.add_argument("--star-seconds", type=float, default=3, help="after which a narrower set is taken")
    parser.add_argument("--memory", type=float, default=8, help="GB")
    factors = list[float]()
    torch.set_num_threads(1)
    with torch.no_grad():
        print_table(table(parser.parse_args(), factors))
    print(f"The least safety factor is {min(factors, default=np.inf):.1f}, on {len(factors)} networks.")
    sys.exit(not all(factor > 1 for factor in factors))


if __name__ == "__main__":
    main()
