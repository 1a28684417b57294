"""The search stage that bounds a unit's goals by the certified gain of `unet_star.gain`."""

from unet_star.search.by_gain.attempt import applies, run

__all__ = ["applies", "run"]
