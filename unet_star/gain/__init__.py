"""Bounds on a set with one parameter, from real passes and the network's certified gain. docs/gain.md has the proof."""
