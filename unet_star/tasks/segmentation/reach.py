"""One star through one model, for users who work with stars themselves."""

from typing import Any

from onnx_ops import load_model
from unet_star import star as stars
from unet_star.options import Options
from unet_star.star import TensorStar


def reach(model: Any, star: TensorStar, options: Options | None = None) -> TensorStar:
    """A star that holds the model's class scores for every image in `star`, in real arithmetic.

    Scores are taken before any final Softmax, Sigmoid or ArgMax. A single logit is paired with a background score of 0.
    """
    return stars.reach(load_model(model).segmenter(star.shape).graph, star, options)
