#!/usr/bin/env bash
# Runs the Python tests on the oldest Python and libraries that pyproject.toml names.
#
# Usage: scripts/check-oldest.sh [PYTEST_ARGUMENT...]
# It tests the wheel in dist/, which scripts/release.sh builds. If PYTHONPATH is set, it tests the
# package that it finds there instead. PYTHON names the interpreter, if that is not on the PATH.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

VENV=target/oldest

# oldest NAME
# Prints the lower bound that follows NAME in pyproject.toml.
oldest() {
    grep --only-matching --perl-regexp --max-count 1 "$1>=\K[0-9.]+" pyproject.toml ||
        { echo "pyproject.toml has no lower bound for $1" >&2 && return 1; }
}

python_version=$(oldest 'requires-python = "')
libraries=()
for library in numpy pandas polars pyarrow; do
    libraries+=("$library==$(oldest "\"$library")")
done

[[ -x $VENV/bin/pip ]] || "${PYTHON:-python$python_version}" -m venv "$VENV"
[[ $("$VENV/bin/python" --version) == "Python $python_version."* ]] ||
    { echo "$VENV is not of Python $python_version. Delete it, and set PYTHON." >&2 && exit 2; }
pip=("$VENV/bin/python" -m pip install --quiet --disable-pip-version-check --only-binary :all:)
# The other libraries are only the tests' tools, so any version that fits will do.
"${pip[@]}" "${libraries[@]}" duckdb h5py pytest scipy
[[ -n ${PYTHONPATH:-} ]] || "${pip[@]}" --force-reinstall --no-deps dist/*.whl

echo "Python $python_version, ${libraries[*]}"
(($#)) || set -- python/tests --ignore python/tests/test_spark.py
"$VENV/bin/python" -m pytest --quiet -o cache_dir="$VENV/pytest" "$@"
