"""Where work runs, and within which limits."""
