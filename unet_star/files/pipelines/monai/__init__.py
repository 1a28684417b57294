"""A MONAI bundle, as its inference config runs it."""
