"""The contents of report.json for each task. A report is a plain dict, which is checked against these when read."""

from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypedDict, final

from unet_star.study.figures import Clean, Likely, Observed, Proved
from unet_star.study.hashes import Named
from unet_star.study.identity import FieldRecord, Inputs
from unet_star.study.limits import Outcome

FORMAT = 1  # the version of the keys that other programs read. Keys are only added, so it stays.
VERSION = 3  # the version of all that a folder holds; see migrations.py

Status = Literal["complete", "timeout"]
Kind = Literal["proved", "statistical", "observed"]


class Provenance(TypedDict):
    """How a result was made."""

    format: int  # the version of the keys; releases only add to them
    version: int  # the version of the folder's files
    revision: int  # the revision of the rules by which the answer was made
    options: dict[str, Any]  # the fields of `Options`
    versions: dict[str, str]  # the versions of unet-star and of the libraries that it ran with
    command: str | None  # the command line without folders; None for a call from Python


class Asked(Provenance):
    """The part of a report that says what was asked, and is known before any work."""

    task: str  # such as "analyze" or "assess-cohort"
    identity: str  # one hash of all that can change the answer
    inputs: Inputs


class Seconds(TypedDict):
    total: float  # the whole task, with loading and writing
    analysis: NotRequired[float]  # the search or the draws alone


class Report(Asked):
    """The keys that the reports of all tasks on scans have."""

    status: Status
    seconds: Seconds
    warnings: list[str]  # signs that the question may not be the one that was meant


class Stored(TypedDict):
    """Where a result's inputs are, seen from its folder. The parts of a cohort or a protocol share theirs."""

    model: str | None  # None for the user's own code
    is_whole: bool  # whether that ONNX file has all steps before the post-processing built in
    image: str  # the folder that holds image.npy


class OnOneImage(Report):
    """The keys that an analysis and an assessment of one image share."""

    advice: list[str]  # what to try next, as sentences
    output_shape: Sequence[int]
    device: str  # where it was computed
    stored: Stored
    observed: Observed | None  # what real inputs did; None if none was run


class Forecast(TypedDict):
    """What a proof was expected to cost."""

    kinks: int  # ReLUs that switch inside the set
    seconds: float  # the time that the proof was expected to take


class Rechecked(TypedDict):
    """The mark that `recheck` leaves in a report."""

    date: str
    sha256: str  # a hash of the report and of every file beside it
    has_mask: bool  # whether the Dice with a mask was confirmed too


class AnalysisReport(OnOneImage, Proved):
    """The report of `analyze`. Its `observed` says what real inputs did, and its other figures hold for every input.

    Examples:
        >>> proved: unet_star.AnalysisReport = unet_star.Result.read("demo").report
        >>> proved["dice_at_least"] <= proved["observed"]["worst_dice"]
        True
    """

    generators: dict[str, int]  # the number of generators in the "initial" and the "final" star
    stages: dict[str, dict[str, float]]  # what each stage decided, and its time
    units: int  # pieces of work: a tile with a box of parameters
    witnesses: int  # how many witnesses are stored
    strength_range: Sequence[float] | None  # the lowest and highest strength, if the set has one parameter
    proved_range: Sequence[float] | None  # the part of that range on which every voxel is decided, but for ties
    forecast: Forecast | None
    slack: float | None  # the room that proofs kept for rounding, at the margin nearest to zero
    error_probability: float  # a bound on the chance that the program's own random probes made any proof here wrong
    probe_seed: int | None  # the `Options.seed` that repeats those probes
    rechecked: Rechecked | bool  # False unless `recheck` has confirmed this folder as it is


class DesignRecord(TypedDict):
    """What an assessment's draws were for."""

    purpose: Literal["bounds", "limits", "observed"]
    limits: dict[str, Any] | None  # the limits that were fixed before the first draw
    scans: int  # the number of scans that share the draws
    ends: int  # the number of inputs at the ranges' ends, which ran before the random draws


class AssessmentReport(OnOneImage):
    """The report of `assess`. Its `likely` has the statistical bounds, and its `observed` what the draws did.

    Examples:
        With the folder from the example of `assess`:

        >>> assessed: unet_star.AssessmentReport = unet_star.Assessment.read("noisy").report
        >>> assessed["risk"] <= assessed["risk_asked"]
        True
    """

    design: DesignRecord
    draws: int  # the number of random inputs that were run, the pilot included
    pilot: int  # the number of draws that only served to fix the scores
    is_fixed: bool  # whether the change has no randomness, so that its one input was run once
    scores: int  # the number of scores that share the risk
    risk: float  # the share of inputs that may break the bounds; 1 if nothing is claimed
    risk_asked: float  # the risk that was asked for; below `risk` after a timeout
    confidence: float
    clean: Clean
    likely: Likely | None  # the statistical bounds; None for limits, for `draws=N`, or after too few draws
    worst_draw: int | None  # the number of the draw that broke a limit, or else had the least Dice
    broken_draws: int  # the number of draws with NaN or infinity in the output
    not_repeatable: list[str]  # the inputs that were the user's own code


class Probe(TypedDict):
    """One strength that a search for the tolerance tried, and its outcome."""

    strength: float
    outcome: str
    reason: str
    observed: Observed | None
    analysed: NotRequired[bool]  # whether a proof was tried, beside real inputs
    fragility: NotRequired[list[float] | None]  # the fragility that was seen, and its proved upper bound
    dice: NotRequired[list[float]]  # the worst structure's proved lower bound, and the least Dice that was seen
    likely: NotRequired[Likely | None]


class ToleranceReport(Report):
    """The report of `tolerance`: the strengths that keep and that break the limit, and each one that was tried.

    Examples:
        With the folder from the example of `tolerance`:

        >>> searched: unet_star.ToleranceReport = json.loads(Path("search/report.json").read_text())
        >>> searched["limit"], searched["nested"]
        ({'min_dice': 0.99}, True)
    """

    tolerance: dict[str, float | None]  # the strengths "proved" and "refuted", or with `assess` "likely" and "exceeded"
    observed: Observed | None  # what real inputs did at the strength that broke the limit
    limit: dict[str, float]
    search: list[float]  # the lowest and the highest strength
    probes: list[Probe]
    parts: list[str]  # the result folders inside this one
    nested: NotRequired[bool]  # whether each strength's set holds those of all lower ones
    error_probability: NotRequired[float]
    risk: NotRequired[float]
    confidence: NotRequired[float]


@final
class CohortReport(Report):
    """The report of `cohort` under perturbations: a row for each scan.

    Examples:
        With the folder from the example of `cohort`:

        >>> gated: unet_star.CohortReport = json.loads(Path("gate/report.json").read_text())
        >>> [(row["scan"], row["gate"]) for row in gated["rows"]]
        [('phantom.npy', 'passed')]
    """

    limits: dict[str, Any]
    fail_above: float | None  # the limit on fragility
    rows: list[dict[str, Any]]  # the rows of cohort.csv
    failing: list[str]  # the scans that were not shown to keep the limits
    parts: list[str]  # the result folders inside this one
    error_probability: NotRequired[float]
    risk: NotRequired[float]
    confidence: NotRequired[float]


class StructureRow(TypedDict):
    """The outcome of one structure under one artefact of a protocol."""

    name: str
    outcome: Outcome
    kind: Kind | None  # what the outcome rests on
    reason: str
    bounds: dict[str, float | None] | None  # each measure's bound by its key, if it passed
    observed: dict[str, float]  # the worst that real inputs did, by the same keys
    voxels: int | None  # the structure's size in the clean segmentation, once that is known


class ProtocolRow(StructureRow):
    """The outcome of one artefact of a protocol. Its figures are those of the worst structure."""

    perturbations: list[str]
    source: str  # where the strength comes from, as the protocol states it
    limits: dict[str, Any]
    not_proved: str | None  # why the row has no proof
    draws: int | None
    fields: list[FieldRecord]
    folder: str | None
    foreground: StructureRow | None  # all structures together, if there are several
    structures: list[StructureRow]


class ProtocolRecord(Named):
    """The protocol's file, its title, and the units in which its strengths were applied."""

    title: str
    units: str


class ProtocolReport(Report):
    """The report of `protocol`: a row for each artefact, and one outcome for all of them.

    Examples:
        With the folder from the example of `protocol`:

        >>> signed: unet_star.ProtocolReport = json.loads(Path("battery/report.json").read_text())
        >>> [(row["name"], row["outcome"]) for row in signed["rows"]]
        [('Cupping', 'passed')]
    """

    outcome: Outcome  # the worst outcome of any row
    protocol: ProtocolRecord
    risk: float
    confidence: float
    seed: int
    scans: int  # the scans that share the draws. With more than 1, a row that passed says nothing of this scan alone.
    rows: list[ProtocolRow]
    clean: dict[str, float | None]
    parts: list[str]  # the result folders inside this one
    date: str
    error_probability: float


class ModelEntry(TypedDict):
    """One model of a cohort's protocol, and its outcome over all scans."""

    name: str
    outcome: Outcome
    inputs: Inputs  # what was asked, without the inputs of any one scan


class ArtefactEntry(TypedDict):
    """One artefact of a cohort's protocol."""

    name: str
    perturbations: list[str]
    source: str
    limits: dict[str, Any]
    fields: list[FieldRecord]


class ScanEntry(TypedDict):
    """The status and the result folder of one model's protocol on one scan."""

    model: str
    scan: str
    status: Literal["complete", "timeout", "error", "pending"]
    cause: str
    folder: str | None
    sha256: str | None  # a hash of the scan's voxels, as they were perturbed
    has_mask: bool
    seed: int | None


class Finding(TypedDict):
    """The outcome of one model's structure under one artefact."""

    model: str
    artefact: str
    structure: str
    outcome: Outcome
    kind: Kind | None
    reason: str
    bounds: dict[str, float | None] | None
    observed: dict[str, float]
    draws: int


class ScanFinding(Finding):
    """A row of structures.csv. With the scope "cohort", its outcome is a random scan's, and not this one's."""

    scan: str
    scope: Literal["scan", "cohort"]
    is_kept: bool  # whether it passed, or kept the limits in all of its share of pooled draws
    voxels: int | None
    page: str | None  # the folder whose report.html shows it


class GridCell(Finding):
    """One structure under one artefact, over all scans. Its figures are those of the worst one."""

    failed: list[str]  # the scans on which it failed


class PairedDraws(TypedDict):
    """What the inputs that both models got did to one structure's Dice with each model's clean segmentation."""

    inputs: int
    lower: int  # how many of them gave the first model the lower Dice
    higher: int  # and how many the higher
    largest_drop: float  # the most by which the first model's Dice was lower


class Comparison(TypedDict):
    """Whether the first model is no worse than the second."""

    answer: Literal["no worse", "worse", "both fail", "undecided"]
    kind: Kind | None
    reason: str


class ComparedCell(Comparison):
    """The comparison of two models for one structure under one artefact."""

    artefact: str
    structure: str
    paired: PairedDraws | None
    dice_with_mask: list[float] | None  # for each model, the mean over the scans of the least that was seen


class Versus(Comparison):
    """The comparison of two models over all structures and artefacts."""

    cells: list[ComparedCell]


@final
class CohortProtocolReport(Report):
    """The report of `cohort` under a protocol: a finding for each model, scan, artefact and structure.

    Examples:
        With the files from the examples of `protocol` and `cohort`:

        >>> release = unet_star.cohort("demo/model.onnx", "scans", out="release", protocol="battery.toml", risk=0.2)
        >>> [(cell["artefact"], cell["outcome"]) for cell in release["grid"]]
        [('Cupping', 'passed')]
    """

    outcome: Outcome  # the first model's outcome
    protocol: ProtocolRecord
    risk: float
    confidence: float
    seed: int
    is_pooled: bool  # whether the scans share the draws
    models: list[ModelEntry]
    artefacts: list[ArtefactEntry]
    scans: list[ScanEntry]
    groups: dict[str, dict[str, str]]  # each scan's group, for each way to group them
    grid: list[GridCell]
    versus: Versus | None  # the comparison with the earlier model
    rows: list[ScanFinding]  # the rows of structures.csv
    parts: list[str]  # the result folders inside this one
    date: str
    error_probability: float


TYPES: dict[str, Any] = {
    "analyze": AnalysisReport,
    "assess": AssessmentReport,
    "tolerance": ToleranceReport,
    "assess-tolerance": ToleranceReport,
    "cohort": CohortReport,
    "assess-cohort": CohortReport,
    "protocol": ProtocolReport,
    "cohort-protocol": CohortProtocolReport,
}
