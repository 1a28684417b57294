#!/bin/bash
# Marabou as a tool for `unet-star bench --tool`. It passes on the verdict, but no witness.
said=$("${MARABOU:-Marabou}" "$3" "$4" --timeout "${6%.*}" --verbosity 0 2>&1)
echo "$said"
grep -ixE -m 1 'sat|unsat|timeout' <<<"$said" >"$5" || echo error >"$5"
