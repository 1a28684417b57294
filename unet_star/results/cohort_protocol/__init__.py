"""The result of a protocol over a cohort: its findings by structure, the comparison of two models, and their words."""
