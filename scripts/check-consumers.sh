#!/usr/bin/env bash
# Checks that the working tree is easy to depend on, by building applications outside it.
set -euo pipefail

OLDER_ARROWS=(58 59)

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# One folder for every application, so that the dependencies are built once.
export CARGO_TARGET_DIR=$root/target/consumers CARGO_PROFILE_DEV_DEBUG=false CARGO_INCREMENTAL=0

# application NAME MAIN_RS DEPENDENCY...
# Makes a crate and enters it. Each DEPENDENCY is a line of its manifest.
application() {
    local name=$1 main=$2
    shift 2
    echo "-- $name"
    mkdir -p "$work/$name/src"
    cd "$work/$name"
    cp "$main" src/main.rs
    # Starting from our versions, somebody else's new release cannot fail the check.
    cp "$root/Cargo.lock" .
    printf '%s\n' '[package]' "name = \"$name\"" 'edition = "2024"' '[dependencies]' "$@" \
        >Cargo.toml
}

# beside_cudarc CARGO_COMMAND VERSION_FEATURE LINKING_FEATURE
beside_cudarc() {
    local features="[\"std\", \"driver\", \"$2\", \"$3\"]"
    application "beside-$2-$3" "$example" "$from_package" \
        "cudarc = { version = \"*\", default-features = false, features = $features }"
    cargo "$1" --quiet
    # This fails where there are two versions of cudarc, whose features would never have met.
    cargo pkgid --quiet cudarc >/dev/null
}

# readme_block LANGUAGE WORDS with|without
# Prints the README's first block in LANGUAGE that has WORDS, and that mentions Polars or does not.
readme_block() {
    awk -v fence="\`\`\`$1" -v words="$2" -v polars="$3" '
        !inside { inside = index($0, fence) == 1; block = ""; next }
        !/^```/ { block = block $0 "\n"; next }
        { inside = 0 }
        index(block, words) && (block ~ /polars/) == (polars == "with") { found = 1; exit }
        END { if (!found) exit 1; printf "%s", block }
    ' "$root/README.md" && return
    echo "check-consumers.sh: README.md has no $1 block that has \"$2\", $3 polars" >&2
    exit 1
}

example=$work/example.rs
readme_block rust 'fn main' without >"$example"
readme_block rust 'fn main' with >"$work/polars.rs"
polars_dependencies=$(readme_block toml 'pinframe = {' with)

echo "-- package"
cd "$root"
cargo package --quiet --locked --allow-dirty --package pinframe
package_id=$(cargo pkgid --package pinframe)
package=pinframe-${package_id##*[#@]}
tar -xzf "$CARGO_TARGET_DIR/package/$package.crate" -C "$work"
from_package="pinframe = { path = \"$work/$package\" }"

application from-package "$example" "$from_package"
cargo run --quiet

"$root/scripts/snapshot.sh" "$work/pinframe.git"
application from-git "$example" "pinframe = { git = \"file://$work/pinframe.git\" }"
cargo run --quiet

beside_cudarc run cuda-12000 dynamic-loading
beside_cudarc run cuda-13000 dynamic-loading
beside_cudarc check cuda-11040 dynamic-loading
# Linking this one would need the driver's library.
beside_cudarc check cuda-12000 dynamic-linking

# The application asks for the first release of its version, which pinframe must accept.
for version in "${OLDER_ARROWS[@]}"; do
    sed -E "s/(arrow[-_])58/\1$version/g" "$root/scripts/consumers/older_arrow.rs" >"$work/older.rs"
    application "on-arrow-$version" "$work/older.rs" \
        "pinframe = { path = \"$work/$package\", features = [\"arrow-$version\"] }" \
        "arrow-"{array,buffer,data,schema}" = \"=$version.0.0\""
    cargo run --quiet
done

# The README's own lines, but for where pinframe comes from. Only checked, since Polars is large.
application with-polars "$work/polars.rs" "$(sed -E -e '/^\[dependencies\]/d' \
    -e "/^pinframe = /s#(git|path|version) = \"[^\"]*\"#path = \"$work/$package\"#" \
    <<<"$polars_dependencies")"
cargo check --quiet
