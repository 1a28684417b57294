"""Which images of a test set a classifier labels correctly under every perturbation."""

from unet_star.tasks.classification.task import certify

__all__ = ["certify"]
