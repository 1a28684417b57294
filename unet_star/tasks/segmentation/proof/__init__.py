"""Proofs about every input of a set: the engine, with the figures and post-processing around it."""
