#!/usr/bin/env bash
# Runs the recipes, each of which checks its own result.
set -euo pipefail

usage() {
    cat <<END
Usage: scripts/run-recipes.sh [RECIPE...]

Runs the recipes that you name, or else all. One that lacks a package, a program or a GPU is
skipped, with the reason. The exit status is 1 if any recipe fails.

  Python  ${PYTHON_RECIPES[*]}
  Rust    ${RUST_RECIPES[*]}

  PYTHON           The interpreter, in which pinframe must be installed [default: python3]
  PINFRAME_DEVICE  The device [default: the first GPU, or else the host device]
END
}

PYTHON_RECIPES=(
    query_with_duckdb group_by_in_cudf score_with_pytorch
    tfidf_in_batches map_in_spark train_with_torchrun
)
RUST_RECIPES=(datafusion polars_lazy object_store)
declare -A MODULES=(
    [query_with_duckdb]="duckdb pyarrow"
    [group_by_in_cudf]="numpy pyarrow pylibcudf"
    [score_with_pytorch]="numpy pyarrow torch"
    [tfidf_in_batches]="pyarrow scipy sklearn torch"
    [map_in_spark]="pandas pyarrow pyspark"
    [train_with_torchrun]="torch"
)

is_rust() {
    [[ -z ${MODULES[$1]:-} ]]
}

# Prints what this machine lacks for a recipe, if anything.
lacks() {
    if is_rust "$1"; then
        command -v cargo >/dev/null || echo cargo
        return
    fi
    "$python" - "$1" "${MODULES[$1]}" <<'END'
import importlib.util, os, shutil, sys
import pinframe

recipe, modules = sys.argv[1:]
missing = [name for name in modules.split() if not importlib.util.find_spec(name)]
if recipe == "map_in_spark" and not (shutil.which("java") or os.environ.get("JAVA_HOME")):
    missing.append("Java")
if recipe == "group_by_in_cudf" and not pinframe.Device().is_gpu:
    missing.append("a GPU")
print(", ".join(missing))
END
}

run() {
    if is_rust "$1"; then
        cargo run --locked --manifest-path recipes/rust/Cargo.toml --bin "$1"
    elif [[ $1 == train_with_torchrun ]]; then
        # The ranks talk only over the loopback interface.
        GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo "$python" -m torch.distributed.run \
            --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 \
            --local-addr 127.0.0.1 "recipes/python/$1.py"
    else
        "$python" "recipes/python/$1.py"
    fi
}

(($#)) || set -- "${PYTHON_RECIPES[@]}" "${RUST_RECIPES[@]}"
for recipe; do
    [[ $recipe != -h && $recipe != --help ]] || { usage && exit; }
    if [[ $recipe == *" "* || " ${PYTHON_RECIPES[*]} ${RUST_RECIPES[*]} " != *" $recipe "* ]]; then
        echo "run-recipes.sh: there is no recipe called '$recipe'" >&2
        usage >&2
        exit 2
    fi
done

# A relative path must still lead to the interpreter from the repository's root.
python=${PYTHON:-python3}
[[ $python != */* || $python == /* ]] || python=$PWD/$python
cd "$(dirname "${BASH_SOURCE[0]}")/.."

summary=() exit_status=0
for recipe; do
    echo "== $recipe"
    started=$SECONDS
    if ! missing=$(lacks "$recipe"); then
        outcome=FAILED exit_status=1
    elif [[ -n $missing ]]; then
        outcome="skipped, since it needs $missing"
    elif run "$recipe"; then
        outcome="passed in $((SECONDS - started)) s"
    else
        outcome=FAILED exit_status=1
    fi
    summary+=("$recipe: $outcome")
done
echo
printf '%s\n' "${summary[@]}"
exit "$exit_status"
