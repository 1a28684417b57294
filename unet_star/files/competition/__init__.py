"""The files of VNN-COMP."""
