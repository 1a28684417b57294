"""A unit's goals against the tubes of `unet_star.gain`."""

from unet_star.search.by_gain.attempt import applies, run

__all__ = ["applies", "run"]
