"""The forecast and the progress of a proof, in words."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from unet_star import tuning
from unet_star.options import Options
from unet_star.printing import duration

if TYPE_CHECKING:  # --help loads this file, and must not load the engine
    from unet_star.results.reports import AnalysisReport
    from unet_star.search.outcomes import Progress, ProofForecast


def forecast_line(forecast: ProofForecast, options: Options) -> str:
    """The line that announces a proof's expected time, with advice if that is far beyond the timeout.

    The advice assumes that time grows with the strength, as the kinks do, and is shared among the cores.
    """
    line = f"Forecast: {forecast.kinks:,} kinks, about {duration(forecast.seconds)}."
    if (excess := forecast.seconds / options.timeout) <= tuning.FAR_BEYOND:
        return line
    times = math.ceil(excess)
    return (
        f"{line} That is far beyond --timeout {options.timeout:g}. Try 1/{times:,} of the strength, "
        f"{times * options.workers:,} cores with --ray, or assess for a statistical guarantee."
    )


def time_left(progress: Progress) -> str:
    if progress.done > 0:
        return f"; {progress.done:.0%} done, about {duration(progress.seconds * (1 / progress.done - 1))} left"
    if progress.forecast and progress.forecast.seconds > progress.seconds:
        return f"; about {duration(progress.forecast.seconds - progress.seconds)} left"
    return ""


def proved_range(report: AnalysisReport, unit: str = "") -> dict[str, str]:
    """The "Proved range" line of a proof that finished only part of its range of strengths; otherwise an empty dict."""
    ends = report["proved_range"]
    if not (ends and report["counts"]["unknown"]) or list(ends) == list(report["strength_range"] or ()):
        return {}
    part = f"from about {ends[0]:.4g} to {ends[1]:.4g}{unit}"
    return {"Proved range": f"{part}, no unknown voxel changes its label, ties aside"}
