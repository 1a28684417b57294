"""The tasks of a VNN-COMP tool."""
