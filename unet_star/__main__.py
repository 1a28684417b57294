import sys

from unet_star.cli import main

if __name__ == "__main__":
    sys.exit(main())
