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
from unet_star.tasks.segmentation.protocol.schedule import Schedule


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
    """Hold one image to a battery of artefacts: "ct", "mr" or a TOML file. Returns report.json's contents.

    `out` gets a result folder for each artefact, and `report.html` with a row for each. The timeout covers all of
    them, and `resume` goes on from where it ended. `risk`, `confidence` and `seed` override those of the file.
    """
    started, options = task_start(), (options or Options()).seeded()
    battery = Battery.read(protocol).sampled(risk=risk, confidence=confidence, seed=seed)
    clock = Clock(seconds_left(options.timeout, started))
    notes = journal.inherited()  # of a predecessor that was killed, whose folder is then this run's own
    destination = Destination.of(out, force and not notes, (resume and not force) or bool(notes))
    with opened_model(model, options, battery.in_its_units(preprocessing), deployment, proves=False) as deployed:
        schedule = Schedule(battery, Study.open(deployed, image, options, mask, region), clock, destination)
        schedule.recall()
        schedule.keep_journal(notes)
        if on_plan:
            plan = schedule.plan()
            on_plan(replace(plan, seconds=plan.seconds + time.perf_counter() - started))
        return schedule.work(on_row)
