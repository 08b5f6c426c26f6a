#!/usr/bin/env bash
# Installs the command and the Python package outside the checkout, from their packages and from a
# git URL, and runs each. The builds are not optimised, and still take minutes.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export CARGO_TARGET_DIR=$root/target/consumers CARGO_PROFILE_DEV_DEBUG=false CARGO_INCREMENTAL=0
export MATURIN_PEP517_ARGS="--profile dev" PIP_DISABLE_PIP_VERSION_CHECK=1
# Both must build whatever CUDA toolkit is installed.
export CUDA_HOME=$root/scripts/unknown-toolkit
export PATH=$CUDA_HOME:$PATH
flights=$root/datasets/flights.parquet

# install_command NAME CARGO_INSTALL_ARGUMENTS...
install_command() {
    echo "-- the command from $1"
    cargo install --quiet --debug --root "$work/command-$1" "${@:2}"
    "$work/command-$1/bin/pinframe" roundtrip "$flights"
}

# install_python NAME REQUIREMENT
install_python() {
    echo "-- the Python package from $1"
    python3 -m venv "$work/python-$1"
    "$work/python-$1/bin/pip" install --quiet "$2"
    "$work/python-$1/bin/python" -c \
        'import pinframe, sys; assert pinframe.load(sys.argv[1]).take([0]).shape == (1, 19)' "$flights"
}

cd "$root"
scripts/snapshot.sh "$work/pinframe.git"
cargo package --quiet --locked --allow-dirty --no-verify \
    --package pinframe --package pinframe-benches --package pinframe-cli
package_id=$(cargo pkgid --package pinframe)
version=${package_id##*[#@]}
python3 -m venv "$work/tools"
"$work/tools/bin/pip" install --quiet maturin
"$work/tools/bin/maturin" sdist --out "$work"

cd "$work"
for crate in pinframe pinframe-benches pinframe-cli; do
    tar -xzf "$CARGO_TARGET_DIR/package/$crate-$version.crate"
done
install_command git --locked --git "file://$work/pinframe.git" pinframe-cli
install_command package --path "pinframe-cli-$version" \
    --config "patch.crates-io.pinframe.path='$work/pinframe-$version'" \
    --config "patch.crates-io.pinframe-benches.path='$work/pinframe-benches-$version'"
install_python git "git+file://$work/pinframe.git"
install_python package "$work/pinframe-$version.tar.gz"
