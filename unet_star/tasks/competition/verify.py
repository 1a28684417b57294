"""Whether the violation that a VNN-LIB property, or an extended spec, describes can happen."""

import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnx_ops import Network, load_model
from specs.conditions import LabelsChanged
from specs.vnnlib import ExtendedSpec, read_spec
from specs.vnnlib.deadline import Expired
from specs.vnnlib.scanner import read_text
from unet_star.errors import InputError, is_out_of_memory
from unet_star.execution import journal
from unet_star.execution.alarm import Overdue, alarm
from unet_star.execution.budget import task_memory
from unet_star.files.atomic import check_destination, result_file
from unet_star.files.competition.verification import Verification
from unet_star.options import Options
from unet_star.search import TileableScan, find_violation, staying_connected
from unet_star.tasks.competition.certificate import check_scope, write_folder
from unet_star.tasks.competition.queries.binding import bind
from unet_star.tasks.competition.queries.judge import Judge
from unet_star.tasks.competition.queries.rounds import decide_property
from unet_star.tasks.scope import certifying, in_scope
from unet_star.tiling.inference import segment
from unet_star.tiling.planning import fits_one_inference

_CAVEAT = "the query declares floating-point types, but proofs are in real arithmetic with a margin, not bit-exact"


def verify(
    model: Any,
    spec: Path | str,
    result: Path | str | None = None,
    *,
    options: Options | None = None,
    certificate: Path | str | None = None,
    force: bool = False,
) -> Verification:
    """Decide whether the violation that a VNN-LIB property or an extended spec describes can happen.

    Args:
        model: One model as for `spec`, or for VNN-LIB 2.0 a mapping from the query's network names to models.
        spec: The `.vnnlib` file.
        result: Where to write the competition's result file. After a failure that file says `error`.
        options: The time, memory and cores to use, and the engine's settings.
        certificate: A folder to write for `recheck`.
        force: Replace an earlier certificate folder.

    Examples:
        With the file from the example of `spec`:

        >>> unet_star.verify("demo/model.onnx", "cupping.vnnlib").result
        'unsat'
    """
    options = options or Options()
    decide = partial(_decide, model, Path(spec), options)
    if certificate is not None:
        decide = partial(_decide_into, Path(certificate), force, model, Path(spec), options)
    if result is None:
        return decide()
    sources = [spec, *(model.values() if isinstance(model, Mapping) else [model])]
    if any(isinstance(source, Path | str) and Path(source).resolve() == Path(result).resolve() for source in sources):
        raise InputError(f"the result file {result} would replace an input")
    _write_word(result, "timeout")  # what is left if the process is killed
    try:
        found = decide()
    except Exception:
        _write_word(result, "error")
        raise
    with result_file(result) as path:
        found.write(path)
    return found


def _write_word(result: Path | str, word: str) -> None:
    with result_file(result) as path:
        path.write_text(f"{word}\n", encoding="utf-8")


def _decide_into(out: Path, force: bool, model: Any, path: Path, options: Options) -> Verification:
    check_destination(out, force)
    with in_scope():
        found = _decide(model, path, certifying(options))
    (own,) = model.values() if isinstance(model, Mapping) else [model]
    write_folder(out, force, found, load_model(own).proto.SerializeToString(), read_text(path))
    return found


def _decide(model: Any, path: Path, options: Options) -> Verification:
    if not journal.inherited():
        journal.note("the files are in order")
    with task_memory(options.resources):
        try:
            with alarm(options.timeout):
                return _read_and_decide(model, path, options)
        except Overdue:
            return Verification("timeout")
        except Exception as error:
            if not is_out_of_memory(error):
                raise
    return Verification("unknown", notes=(f"this needs more than --memory {options.memory:g}",))


def _read_and_decide(model: Any, path: Path, options: Options) -> Verification:
    deadline = time.monotonic() + options.timeout
    try:
        claim = read_spec(path, deadline)
    except Expired:
        return Verification("timeout")
    if options.certificate:
        with in_scope():
            check_scope(model, claim, read_text(path))
    with staying_connected(options.resources):
        if isinstance(claim, ExtendedSpec):
            return _decide_extended(model, claim, options, deadline)
        found = decide_property(Judge(bind(model, claim), claim, options.workers), options, deadline)
    if any(tensor.element.lower() != "real" for tensor in claim.tensors):
        return replace(found, notes=(*found.notes, _CAVEAT))
    return found


def _decide_extended(model: Any, spec: ExtendedSpec, options: Options, deadline: float) -> Verification:
    if isinstance(model, Mapping):
        raise InputError("an extended spec names no network; give verify MODEL SPEC")
    network = load_model(model, labels=spec.labels).segmenter(spec.image.shape, options.workers)
    return _decide_labels(network, spec, options, deadline)


def _decide_labels(network: Network, spec: ExtendedSpec, options: Options, deadline: float) -> Verification:
    scan = TileableScan(network, spec.image, None, options.algorithm, options.resources)
    labels = segment(scan)
    timed = options.until(deadline)
    answer = find_violation(network, spec.input_set, LabelsChanged(labels, spec.allowed(labels), spec.image), timed)
    if answer.witness is None:
        return Verification(
            answer.result, bracket=answer.bracket, notes=answer.advice, error_probability=answer.error_probability
        )
    if not fits_one_inference(scan):
        return Verification("sat", parameters=answer.witness, bracket=answer.bracket)
    image = spec.input_set.realise(answer.witness)
    inputs = np.concatenate([array.ravel() for array in network.inputs.feed(image).values()])
    return Verification("sat", inputs, network.outputs(image), answer.witness, answer.bracket)
