"""The folder in which `verify` keeps a property with the certificate of its answer."""

import math
from pathlib import Path
from typing import Any

from specs.vnnlib import ExtendedSpec, Property
from star_check.maps import Rejected
from star_check.network import read_network
from star_check.vnnlib import read_property
from unet_star.archive import save_arrays
from unet_star.files.atomic import CERTIFICATE, result_folder
from unet_star.files.competition.verification import Verification
from unet_star.results.folder import write_report
from unet_star.search.certificate import packed
from unet_star.study.hashes import digest
from unet_star.tasks.competition.queries.binding import bind
from unet_star.tasks.competition.queries.judge import Judge
from unet_star.tasks.scope import check_alike


def check_scope(model: Any, claim: Property | ExtendedSpec, text: str) -> None:
    if isinstance(claim, ExtendedSpec):
        raise Rejected("an extended spec is out of scope; analyze --certificate takes its perturbations")
    if claim.networks:
        raise Rejected("a VNN-LIB 2.0 query is out of scope")
    judge = Judge(bind(model, claim), claim)
    nodes = read_network(judge.model.proto.SerializeToString())
    list(read_property(text, math.prod(nodes[0].dims), math.prod(nodes[-1].dims)))
    check_alike(nodes, judge.model.function(judge.threads, judge.shapes).graph)


def write_folder(out: Path, force: bool, found: Verification, model: bytes, text: str) -> None:
    files = {"model": ("model.onnx", model), "property": ("property.vnnlib", text.encode())}
    inputs = {role: {"verified_sha256": digest(content)} for role, (_, content) in files.items()}
    with result_folder(out, force) as folder:
        for name, content in files.values():
            (folder / name).write_bytes(content)
        found.write(folder / "result.txt")
        save_arrays(folder / CERTIFICATE, **packed(found.hints))
        write_report({"task": "verify", "result": found.result, "inputs": inputs, "rechecked": False}, folder)
