"""The competition's entry point for a benchmark: `generate_properties.py SEED` writes ours into the working folder."""

import shutil
import sys
from tempfile import TemporaryDirectory

import unet_star

with TemporaryDirectory() as scratch:
    unet_star.generate(scratch, seed=int(sys.argv[1]), count=48, planar=True)
    shutil.copytree(scratch, ".", ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
