"""Holding one image to a battery of artefacts."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from unet_star.clock import Clock, seconds_left, task_start
from unet_star.execution import journal
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.subject import Source
from unet_star.options import Options
from unet_star.results.reports import ProtocolReport, ProtocolRow
from unet_star.study.deployment import Deployment
from unet_star.study.study import Study, opened_model
from unet_star.tasks.segmentation.destination import Destination
from unet_star.tasks.segmentation.plan import OnPlan
from unet_star.tasks.segmentation.protocol.battery import Battery
from unet_star.tasks.segmentation.protocol.schedule import ProtocolSchedule


def protocol(
    model: Any,
    image: Source,
    protocol: Path | str,
    out: Path | str,
    *,
    risk: float | None = None,
    confidence: float | None = None,
    seed: int | None = None,
    options: Options | None = None,
    preprocessing: Preprocessing | None = None,
    mask: Source | None = None,
    region: Source | None = None,
    deployment: Deployment | None = None,
    force: bool = False,
    resume: bool = False,
    on_plan: OnPlan | None = None,
    on_row: Callable[[ProtocolRow], None] | None = None,
) -> ProtocolReport:
    """Hold one image to a battery of artefacts, each with its limits, and write one page to sign.

    Args:
        model: As for `assess`.
        image: As for `analyze`.
        protocol: `"ct"`, `"mr"` or a TOML file.
        out: The folder to write: `report.html`, and a result folder for each artefact.
        risk: As for `assess`, in place of the protocol's.
        confidence: As for `assess`, in place of the protocol's.
        seed: The seed of the draws, in place of the protocol's.
        options: As for `analyze`. The timeout covers all artefacts.
        preprocessing: As for `analyze`.
        mask: As for `analyze`.
        region: As for `analyze`.
        deployment: As for `analyze`.
        force: Replace an earlier result in `out`.
        resume: Continue the run in `out` that was killed or ran out of time.
        on_plan: Called with the expected cost before the work begins.
        on_row: Called with each artefact's row once it is decided.

    Examples:
        >>> _ = Path("battery.toml").write_text('''
        ... format = 1
        ... name = "Grey levels"
        ... limits = { min_dice = 0.95 }
        ... artefact = [{ name = "Cupping", perturb = "beam-hardening low=0 high=2 slices=14" }]
        ... ''')
        >>> unet_star.protocol("demo/model.onnx", "demo/image.npy", "battery.toml", "battery", risk=0.2)["outcome"]
        'passed'
    """
    started = task_start()
    options = (options or Options()).seeded()
    battery = Battery.read(protocol).sampled(risk=risk, confidence=confidence, seed=seed)
    clock = Clock(seconds_left(options.timeout, started))
    notes = journal.inherited()  # left by a predecessor that was killed, whose folder is then this run's own
    destination = Destination.of(out, force and not notes, (resume and not force) or bool(notes))
    with opened_model(model, options, battery.in_its_units(preprocessing), deployment, proves=False) as deployed:
        schedule = ProtocolSchedule(battery, Study.open(deployed, image, options, mask, region), clock, destination)
        schedule.recall()
        schedule.keep_journal(notes)
        if on_plan:
            plan = schedule.plan()
            on_plan(replace(plan, seconds=plan.seconds + time.perf_counter() - started))
        return schedule.work(on_row)
