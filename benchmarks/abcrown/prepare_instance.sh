#!/bin/bash
# α,β-CROWN needs no preparation, only to be there. ABCROWN names its checkout, and ABCROWN_PYTHON an interpreter that
# has its dependencies.
test -f "${ABCROWN:?name a checkout of alpha-beta-CROWN}/complete_verifier/abcrown.py"
