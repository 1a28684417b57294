"""What a page records of the deployed function and of the command. It names no folder of the user's."""

import shlex
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from unet_star.results import wording
from unet_star.results.next_steps import ELIDED
from unet_star.study.figures import Part, name_of
from unet_star.study.identity import Inputs


def runnable(command: str | None) -> str | None:
    """The command, if it runs as a page prints it: with no folders, stated or left out, and no byte that is no text."""
    if not command or not command.isprintable() or ELIDED in command:
        return None
    return None if any("/" in word.rstrip("/") for word in shlex.split(command)) else command


def preprocessing(inputs: Inputs) -> str:
    if inputs["model"].get("files") and "pipeline" not in inputs:  # a cohort in which no scan has a result
        return "the pipeline's own"
    return wording.preprocessing(inputs)


def inference(inputs: Inputs) -> str:
    stated = dict(inputs["deployment"])
    if "weights" in stated:
        stated["weights"] = PurePath(stated["weights"]).name
    return wording.settings(stated)


def postprocessing(inputs: Inputs) -> str:
    """The post-processing steps in words, in order."""
    if not (steps := inputs.get("postprocessing")):
        return "left out, by --no-postprocessing" if inputs["deployment"].get("no_postprocessing") else "none"
    return "; then ".join(_step(step, inputs["deployment"]) for step in steps)


def _step(step: Mapping[str, Any], deployment: Mapping[str, Any]) -> str:
    def name(number: int) -> str:
        part: Part = {"region": number} if deployment.get("labels") == "regions" else {"label": number}
        return name_of(part, deployment.get("names"))

    if step["step"] == "filled_holes":
        return f"fill the holes of {', '.join(map(name, step['labels']))}"
    kept = "the largest component" if (count := step.get("count", 1)) == 1 else f"the {count} largest components"
    return f"keep {kept} of {', of '.join(' + '.join(map(name, group)) for group in step['groups'])}"
