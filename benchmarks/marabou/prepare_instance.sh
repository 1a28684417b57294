#!/bin/bash
# Marabou needs no preparation, only to be there: `pip install maraboupy` in an environment of its own.
"${MARABOU:-Marabou}" --version
