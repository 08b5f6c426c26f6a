#!/usr/bin/env bash
# Packs the tests, examples, benches and command for a GPU host that has no Rust toolchain.
set -euo pipefail

usage() {
    cat <<'END'
Usage: scripts/bundle.sh [--no-criterion] [--no-polars-bench] [--wheel FILE] [--without PROGRAM]...

Writes dist/pinframe-bundle.tar.xz. On the GPU host, whose glibc must be no older than this one:

    tar -xf pinframe-bundle.tar.xz && pinframe-bundle/run-bundle.sh

  --no-criterion      Leave out the criterion bench, which takes a release build of its own
  --no-polars-bench   Build the command's release without Polars, which takes most of the time.
                      The Polars benchmark cases go missing. The tests keep Polars.
  --wheel FILE        The Python package, from `pip wheel .`, for the steps python and peers
  --without PROGRAM   Leave out a test binary or an example, which the step test then reports as
                      skipped. Each that holds Polars takes about 7 MiB: examples/polars,
                      examples/kernel, tests/polars, and tests/unit-bin, the command's unit tests.
  PINFRAME_TEST_DATA  A folder that travels too, for the conformance and readers tests
END
}

fail() {
    echo "bundle.sh: $*" >&2
    exit 1
}

with_criterion=true release_features=(--features polars) omitted=() wheel=''
while (($#)); do
    case $1 in
        --no-criterion) with_criterion=false ;;
        --no-polars-bench) release_features=() ;;
        --wheel)
            [[ -f ${2:-} ]] || fail "--wheel needs a file"
            wheel=$(realpath "$2")
            shift
            ;;
        --without)
            [[ ${2:-} =~ ^(tests|examples)/[[:alnum:]_-]+$ ]] ||
                fail "--without needs tests/NAME or examples/NAME"
            omitted+=("$2")
            shift
            ;;
        -h | --help) usage && exit ;;
        *) usage >&2 && exit 2 ;;
    esac
    shift
done
for tool in cargo jq strip tar xz; do
    command -v "$tool" >/dev/null || fail "$tool is not installed"
done

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
bundle=$stage/pinframe-bundle
mkdir -p "$bundle"/{bin,benches,debug,examples,tests}

if [[ -n ${PINFRAME_TEST_DATA:-} ]]; then
    mkdir "$bundle/test-data"
    cp -RL "$PINFRAME_TEST_DATA"/* "$bundle/test-data" ||
        fail "PINFRAME_TEST_DATA must be a folder of files"
    chmod -R u+w "$bundle/test-data"
fi
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# collect FOLDER CONDITION CARGO_ARGUMENTS...
# Builds, then strips into FOLDER each executable whose cargo message meets the jq CONDITION.
collect() {
    local folder=$1 condition=$2 found name path
    shift 2
    # The library and the command share a name, so their unit tests go by their kind.
    found=$(cargo "$@" --locked --message-format json-render-diagnostics | jq -r "
        select(.executable and ($condition))
        | .target.kind[0] as \$kind
        | if .profile.test and (\$kind == \"lib\" or \$kind == \"bin\")
          then \"unit-\" + \$kind else .target.name end + \" \" + .executable")
    [[ -n $found ]] || fail "cargo $* built no executable"
    while read -r name path; do
        [[ ! -e $bundle/$folder/$name ]] || fail "two executables are called $name"
        strip -o "$bundle/$folder/$name" "$path"
    done <<<"$found"
}

collect tests '.profile.test' test --no-run
collect examples '.target.kind == ["example"]' test --no-run
touch "$bundle/OMITTED"
for program in "${omitted[@]}"; do
    [[ -f $bundle/$program ]] || fail "there is no $program to leave out"
    rm "$bundle/$program"
    echo "$program" >>"$bundle/OMITTED"
done
collect bin '.target.name == "pinframe"' build --release "${release_features[@]}"
if ((${#release_features[@]} == 0)); then
    # The command's tests need Polars, so they get the build that was made for them.
    collect debug '.target.kind == ["bin"] and (.profile.test | not)' test --no-run
fi
if $with_criterion; then
    collect benches '.target.kind == ["bench"]' bench --no-run --package pinframe-benches
fi
cp -R datasets scripts/run-bundle.sh LICENSE-* "$bundle"
cp benches/*.py "$bundle/benches"
cp -R tests/readers "$bundle"
if [[ -n $wheel ]]; then
    cp --parents python/tests/*.{py,json,pickle} examples/*.py pyproject.toml README.md docs/*.md "$bundle"
    cp --parents recipes/python/*.py scripts/run-recipes.sh "$bundle"
    cp "$wheel" "$bundle/python"
fi
{ git describe --always --dirty 2>/dev/null || echo unknown; } >"$bundle/REVISION"

mkdir -p dist
# A window that spans two executables finds the Polars that they have in common.
tar -C "$stage" -cf - pinframe-bundle | xz --threads=1 --lzma2=preset=1,dict=256MiB >"$stage/archive"
mv "$stage/archive" dist/pinframe-bundle.tar.xz
du -h dist/pinframe-bundle.tar.xz
