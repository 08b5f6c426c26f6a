#!/usr/bin/env bash
# Checks the dependencies, and builds the crate packages, the Python source package and a manylinux
# wheel into dist/. It publishes nothing. Run scripts/check-installs.sh afterwards.
#
# With --dev the wheel is not optimised, which is quicker and serves to try this script.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Zig links against an old glibc, whichever one this machine has.
TOOLS=(maturin==1.17.0 ziglang==0.17.1 auditwheel==6.8.2)
PLATFORM=manylinux_2_28
CRATES=(pinframe pinframe-benches pinframe-cli)

case ${1:-} in
"") profile=(--release) ;;
--dev) profile=(--profile dev --config profile.dev.package.pinframe.opt-level=0 --config profile.dev.debug=false) ;;
*) echo "Usage: $0 [--dev]" >&2 && exit 2 ;;
esac

CARGO_TARGET_DIR=$(realpath --canonicalize-missing "${CARGO_TARGET_DIR:-target}")
export CARGO_TARGET_DIR CARGO_INCREMENTAL=0
dist=$PWD/dist
tools=$CARGO_TARGET_DIR/release-tools
source=$CARGO_TARGET_DIR/wheel-source
package_id=$(cargo pkgid --package pinframe)
version=${package_id##*[#@]}

[[ -x $tools/bin/pip ]] || python3 -m venv "$tools"
"$tools/bin/python" -m pip install --quiet --disable-pip-version-check "${TOOLS[@]}"
export PATH=$tools/bin:$PATH

echo "-- the dependencies"
python3 scripts/dependencies.py check

rm -rf "$dist" "$source"
mkdir -p "$dist" "$source"

# They are not built here, since check-installs.sh builds each as a user would.
echo "-- the crates"
cargo package --quiet --locked --allow-dirty --no-verify "${CRATES[@]/#/--package=}"
for crate in "${CRATES[@]}"; do
    cp "$CARGO_TARGET_DIR/package/$crate-$version.crate" "$dist"
done

echo "-- the source package"
maturin sdist --out "$dist"

# The wheel is built from the source package, so it holds nothing that the package lacks. The files
# get new times, or cargo would take an earlier build for a build of them.
echo "-- the wheel"
tar -xzf "$dist/pinframe-$version.tar.gz" --touch --strip-components 1 -C "$source"
# `license-files` in pyproject.toml takes this into the wheel.
python3 scripts/dependencies.py notices pinframe-python >"$source/LICENSE-THIRD-PARTY"
cd "$source"
# Python ends a daemon thread at exit by unwinding it with libgcc_s. Zig would link an unwinder of its
# own into the module, and the process would crash where the two meet.
unwinder=$(realpath "$(cc -print-file-name=libgcc_s.so.1)")
maturin build "${profile[@]}" --zig --compatibility "$PLATFORM" --auditwheel check --out "$dist" \
    -- -C "link-arg=$unwinder"
auditwheel show "$dist"/*.whl

cd "$dist"
sha256sum -- * | tee SHA256SUMS
