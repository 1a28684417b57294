"""The contents of the report.json of `certify`."""

from typing import Any, TypedDict

from specs.geometry import Constraints
from unet_star.results.reports import Provenance, Status
from unet_star.tasks.classification.image import Word


class CertificationSeconds(TypedDict):
    analysis: float
    total: float
    images: list[float]  # the seconds for each image


class CertificationReport(Provenance):
    """The report of `certify`: a verdict for each image.

    Examples:
        With the folder from the example of `certify`:

        >>> certified: unet_star.CertificationReport = json.loads(Path("rotated/report.json").read_text())
        >>> certified["counts"]["certified"]
        1
    """

    task: str
    status: Status  # "timeout" if any image ran out of time, or after Ctrl-C
    counts: dict[Word, int]
    verdicts: list[Word]  # for each image
    error_probability: float  # the chance that random probes misled any proof; their seed is among the options
    counterexamples: dict[str, list[float]]  # from an image's index to parameters in [0, 1]
    counterexample_values: dict[str, list[str]]  # the same as perturbations, in their own units
    seconds: CertificationSeconds
    warnings: list[str]
    constraints: Constraints
    rank: int | None  # the decomposition's rank, if that was the enclosure
    splits: int | None  # None if splitting was adaptive
    inputs: dict[str, Any]  # the names and hashes of the model and the data, and the perturbations
