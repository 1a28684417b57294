"""A battery of artefacts, each with its limits, and one page to sign."""
