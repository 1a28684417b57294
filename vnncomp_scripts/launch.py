"""The command line, without the collector's passes over torch's objects: they take a fifth of a short run."""

import gc
import sys

from unet_star.cli import main

gc.set_threshold(100_000)
code = main()
gc.freeze()
sys.exit(code)
