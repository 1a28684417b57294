#!/bin/bash
# Decides one instance within TIMEOUT seconds. Whatever happens, it leaves a result file and exits 0.
source "$(dirname "$(readlink -f "$0")")/common.sh"
expect_arguments "v1 CATEGORY ONNX VNNLIB RESULT_FILE TIMEOUT" 6 "$@"
onnx=$3 vnnlib=$4 result=$5

# The search ends a little early, to leave time for writing. The kill is for whatever does not notice.
read -r search hard < <(LC_ALL=C awk -v t="$6" 'BEGIN { t += 0; print t - (t < 10 ? t / 10 : 1), t < 0.1 ? 0.1 : t }')
mkdir -p -- "$(dirname -- "$result")"
echo timeout >"$result"

timeout --foreground --signal KILL "$hard" \
    "$python" -P -m unet_star verify --result="$result" --timeout="$search" -- "$onnx" "$vnnlib" &
runner=$!
trap 'kill "$runner" 2>/dev/null; wait; exit 0' TERM INT HUP
wait "$runner"
status=$?

# The kill at the timeout gives 137, but so does running out of memory: the clock tells them apart.
if ((status != 0 && (status != 137 || SECONDS < ${hard%.*}))) && [ "$(head -n 1 -- "$result")" = timeout ]; then
    echo error >"$result"
fi
exit 0
