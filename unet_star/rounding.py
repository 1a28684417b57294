"""Every allowance for rounding, each with its derivation."""
