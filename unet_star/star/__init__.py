"""TensorStars, and how each layer kind transforms them."""

from unet_star.star.propagation import reach
from unet_star.star.tensor_star import TensorStar

__all__ = ["TensorStar", "reach"]
