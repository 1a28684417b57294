#!/bin/bash
# Installs unet-star into .venv in its checkout. PYTHON names an interpreter, 3.11 or later, to make it with.
set -eu
source "$(dirname "$(readlink -f "$0")")/common.sh"
expect_arguments "v1" 1 "$@"

[ -x "$python" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
if ! "$python" -P -c 'import unet_star.tasks.competition.verify' 2>/dev/null; then
    "$python" -m pip install --editable "$root"
    "$python" -P -c 'import unet_star.tasks.competition.verify'
fi
