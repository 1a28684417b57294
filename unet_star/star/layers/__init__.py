"""A file for each layer kind, with all of its rules."""
