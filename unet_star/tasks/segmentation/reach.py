"""One star through one model, for users who work with stars themselves."""

from dataclasses import replace
from typing import Any

from onnx_ops import load_model
from onnx_ops.precision import all_digits
from unet_star import star as stars
from unet_star.options import Options
from unet_star.star import TensorStar
from unet_star.star.drift import Drift


def reach(model: Any, star: TensorStar, options: Options | None = None) -> TensorStar:
    """Return a star that holds the model's class scores for every image in `star`, in real arithmetic.

    Scores are taken before any final Softmax, Sigmoid or ArgMax. A single logit is paired with a background score of 0.
    The star carries the runtime's rounding beside its members, which `contains` allows for and `ranges` leaves out.

    Args:
        model: An ONNX file, its bytes, an `onnx.ModelProto` or a `torch.nn.Module`.
        star: The set of input images.
        options: Its `relu`, `concat` and `drop_zero_generators` choose the variant of the star.

    Examples:
        >>> offsets = unet_star.TensorStar.of(np.load("demo/image.npy"), [0.001])  # every offset within ±0.001
        >>> lower, upper = unet_star.reach("demo/model.onnx", offsets).ranges()
        >>> bool(lower[0, 0, 0, 0] > upper[1, 0, 0, 0])  # at the first voxel, the background always wins
        True
    """
    options = options or Options()
    network = load_model(model, settled=True).segmenter(star.shape)
    drift = star.drift or Drift.of_input(star.anchor, star.radius.to(star.dtype), network.precision)
    with all_digits(star.anchor.device.type):
        return stars.reach(network.graph, replace(star, drift=drift), options.algorithm, options.memory)
