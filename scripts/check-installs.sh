#!/usr/bin/env bash
# Installs each package that scripts/release.sh left in dist/ outside the checkout, and then the same
# from a git URL. Each must take the flights to the device and back. The builds are not optimised,
# and still take minutes.
#
# Usage: scripts/check-installs.sh [wheel] [source] [crate] [command] [git]
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
dist=$root/dist
flights=$root/datasets/flights.parquet

(($#)) || set -- wheel source crate command git
for part; do
    [[ $part =~ ^(wheel|source|crate|command|git)$ ]] ||
        { echo "Usage: $0 [wheel] [source] [crate] [command] [git]" >&2 && exit 2; }
done
[[ -f $dist/SHA256SUMS ]] || { echo "Run scripts/release.sh first." >&2 && exit 2; }

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
CARGO_TARGET_DIR=$(realpath --canonicalize-missing "${CARGO_TARGET_DIR:-$root/target/consumers}")
export CARGO_TARGET_DIR CARGO_PROFILE_DEV_DEBUG=false CARGO_INCREMENTAL=0
UNOPTIMISED=(--config profile.dev.package.pinframe.opt-level=0)
export MATURIN_PEP517_ARGS="--profile dev ${UNOPTIMISED[*]}" PIP_DISABLE_PIP_VERSION_CHECK=1
# All must build whatever CUDA toolkit is installed.
export CUDA_HOME=$root/scripts/unknown-toolkit
export PATH=$CUDA_HOME:$PATH
unset PYTHONPATH

cd "$root"
package_id=$(cargo pkgid --package pinframe)
version=${package_id##*[#@]}
# The files in a package have old times, so cargo would take an earlier build for a build of them.
cargo clean --quiet --package pinframe --package pinframe-python
cd "$work"
for crate in "$dist"/*.crate; do
    tar -xzf "$crate" --touch
done

# install_python NAME REQUIREMENT
install_python() {
    echo "-- the Python package from $1"
    local python=$work/python-$1/bin/python
    python3 -m venv "$work/python-$1"
    "$python" -m pip install --quiet --no-cache-dir "$2"
    # The package needs no other library to load a file.
    "$python" -c 'import pinframe, sys; assert pinframe.load(sys.argv[1]).shape[1] == 19' "$flights"
    "$python" -m pip install --quiet pyarrow
    "$python" - "$flights" "$version" <<'END'
import sys

import pyarrow.parquet

import pinframe

_, path, version = sys.argv
assert pinframe.__version__ == version
flights = pyarrow.parquet.read_table(path)
assert pinframe.upload(flights).to_arrow().equals(flights)
assert pinframe.load(path).to_arrow().equals(flights)
print(f"{len(flights)} rows came back")
END
}

# depend_on NAME SOURCE
# SOURCE says in a manifest's words where the crate comes from.
depend_on() {
    echo "-- the crate from $1"
    mkdir -p "application-$1/src"
    # Starting from our versions, somebody else's new release cannot fail the check.
    cp "$root/Cargo.lock" "application-$1"
    cat >"application-$1/Cargo.toml" <<END
[package]
name = "application"
edition = "2024"

[dependencies]
pinframe = { $2, features = ["parquet"] }
cudarc = { version = "0.19", default-features = false, features = ["cuda-12000"] }
END
    cat >"application-$1/src/main.rs" <<'END'
use pinframe::{Device, LoadOptions, Loader};

fn main() -> Result<(), pinframe::Error> {
    let path = std::env::args().nth(1).expect("the path of a file");
    let device = Device::auto()?;
    let flights = device.download(&device.load(Loader::file(path).open()?, &LoadOptions::new())?)?;
    assert_eq!((flights.num_rows(), flights.num_columns()), (336_776, 19));
    assert_eq!(device.download(&device.upload(&flights)?)?, flights);
    println!("{} rows came back", flights.num_rows());
    Ok(())
}
END
    cargo run --quiet --manifest-path "application-$1/Cargo.toml" -- "$flights"
}

# install_command NAME CARGO_INSTALL_ARGUMENTS...
install_command() {
    echo "-- the command from $1"
    cargo install --quiet --debug "${UNOPTIMISED[@]}" --root "$work/command-$1" "${@:2}"
    [[ $("$work/command-$1/bin/pinframe" --version) == "pinframe $version" ]]
    "$work/command-$1/bin/pinframe" roundtrip "$flights"
}

check_wheel() {
    install_python wheel "$dist/pinframe-$version"-*.whl
    grep --quiet '^arrow-array ' python-wheel/lib/*/site-packages/pinframe-*/licenses/LICENSE-THIRD-PARTY
    # release.sh says why the module must use the system's unwinder.
    [[ $(ldd python-wheel/lib/*/site-packages/pinframe/_native.abi3.so) == *libgcc_s* ]] ||
        { echo "The wheel's module does not link libgcc_s." >&2 && exit 1; }
}

check_source() {
    install_python source "$dist/pinframe-$version.tar.gz"
}

check_crate() {
    # A build reads none of the manual's pages, but the crate's doctests include them.
    local file
    sed -nE 's/.*include_str!\("([^"]+)"\).*/\1/p' "pinframe-$version/src/lib.rs" | while read -r file; do
        [[ -f pinframe-$version/src/$file ]] || { echo "The crate lacks $file." >&2 && exit 1; }
    done
    depend_on package "path = \"$work/pinframe-$version\""
}

check_command() {
    install_command package --path "pinframe-cli-$version" \
        --config "patch.crates-io.pinframe.path='$work/pinframe-$version'" \
        --config "patch.crates-io.pinframe-benches.path='$work/pinframe-benches-$version'"
}

check_git() {
    local url=file://$work/pinframe.git
    "$root/scripts/snapshot.sh" "$work/pinframe.git"
    depend_on git "git = \"$url\""
    install_command git --locked --git "$url" pinframe-cli
    install_python git "git+$url"
}

for part; do
    "check_$part"
done
echo "Every installation ran."
