"""Whether `star_check` can follow a question. This is checked first, so that no certificate is made in vain."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from onnx_ops.graph import Graph
from onnx_ops.layers import Relu
from star_check.maps import Node, Rejected
from unet_star.errors import InputError
from unet_star.options import Options


@contextmanager
def in_scope() -> Iterator[None]:
    try:
        yield
    except Rejected as error:
        raise InputError(f"--certificate: {error}") from None


def certifying(options: Options) -> Options:
    """The options for a run that records a certificate. Refuses settings that the checker cannot follow."""
    if options.algorithm.is_published:
        raise Rejected("--method paper rests on an LP solver, which leaves no evidence")
    if options.algorithm.looser_variants:
        raise Rejected("the checker knows only --relu triangle and --concat preserve")
    return replace(options, certificate=True, checkpoint=None)


def check_alike(nodes: list[Node], graph: Graph) -> None:
    """Refuse a model that the checker and the engine split into different ReLUs, since hints name a ReLU by its
    number."""
    ours = [math.prod(node.shape) for node in graph.nodes if isinstance(node.layer, Relu)]
    if ours != [math.prod(node.shape) for node in nodes if node.is_relu]:
        raise Rejected("the checker breaks this model's activations into other ReLUs than the verifier does")
