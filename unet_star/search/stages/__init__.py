"""The stages of the cascade that bound goals without branching."""
