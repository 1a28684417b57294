#!/bin/bash
# Loads the program once, so that the timed run finds it compiled and in the disk cache. It reads neither file.
source "$(dirname "$(readlink -f "$0")")/common.sh"
expect_arguments "v1 CATEGORY ONNX VNNLIB" 4 "$@"

"$python" -P -c 'import unet_star.tasks.verify'
exit 0
