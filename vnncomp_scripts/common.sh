# Sourced by the three scripts: checks their arguments, and finds the checkout and its Python.

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
python=${UNET_STAR_PYTHON:-$root/.venv/bin/python}
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}

expect_arguments() { # USAGE COUNT ARGUMENT...
    if [ "${3-}" != v1 ] || [ $(($# - 2)) -ne "$2" ]; then
        echo "usage: $(basename "$0") $1" >&2
        exit 1
    fi
}
