#!/bin/bash
# Loads the program once, so that the timed run finds it compiled and in the disk cache. It reads neither file.
source "$(dirname "$(readlink -f "$0")")/common.sh"
expect_arguments "v1 CATEGORY ONNX VNNLIB" 4 "$@"

env -u PYTHONDONTWRITEBYTECODE "$python" -P -c 'import unet_star.cli, unet_star.tasks.competition.verify; unet_star.cli.build_parser()'
exit 0
