"""The entry point of `python -m unet_star`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # `python -m` looks in the working folder first, where a user's `specs.py` would hide our package of that name.
    if not sys.flags.safe_path and Path(sys.path[0]).resolve() != Path(__file__).resolve().parents[1]:
        del sys.path[0]

    from unet_star.cli import main

    sys.exit(main())
