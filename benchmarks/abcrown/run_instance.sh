#!/bin/bash
# α,β-CROWN as a tool for `unet-star bench --tool`, on planar instances. ABCROWN_SETTINGS names other settings.
settings=$(readlink -f "${ABCROWN_SETTINGS:-$(dirname "$0")/planar.yaml}")
# Without huge pages and an allocator that keeps its memory, a third of its time goes into page faults.
export THP_MEM_ALLOC_ENABLE=1 MALLOC_MMAP_THRESHOLD_=4000000000 MALLOC_TRIM_THRESHOLD_=4000000000
unset PYTHONPATH
echo timeout >"$5"
timeout --foreground --signal KILL "$6" "${ABCROWN_PYTHON:-python}" "$ABCROWN/complete_verifier/abcrown.py" \
    --config "$settings" --onnx_path "$3" --vnnlib_path "$4" --results_file "$5" --timeout "$6" --save_adv_example
status=$?
if ((status != 0 && status != 137)); then
    echo error >"$5"
fi
