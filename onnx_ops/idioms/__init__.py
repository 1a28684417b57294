"""Constructions that benchmark models use, such as a count of correct pixels, recognised from their nodes."""
