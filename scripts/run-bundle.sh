#!/usr/bin/env bash
# Tests and measures pinframe from the root of a bundle that scripts/bundle.sh made.
# There is no `set -e`: a check that fails should not cost the results of the later ones.
set -uo pipefail

usage() {
    cat <<'END'
Usage: run-bundle.sh [--output FOLDER] [--scale S] [--limit SECONDS] [STEP...]

Steps, by default all but criterion:
  test       Every test binary and example
  sanitize   compute-sanitizer's memcheck on a selection of the tests and on two round trips
  bench      pinframe doctor, then pinframe bench into bench.jsonl
  peers      PyTorch and CuPy into peers.jsonl
  criterion  The criterion benches

  --output FOLDER  Where the results and each step's STEP.log go [default: results]
  --scale S        Shrink the benchmarks' workloads to this share
  --limit SECONDS  Stop any one program after this long [default: 600]
  PINFRAME_DEVICE  The device [default: cuda:0]
END
}

# The sanitizer is slow, so it gets one test of each way in which memory is used and released.
SANITIZED_SUITE=(
    calls::a_download_fills_its_result_directly
    calls::a_wide_batch
    columns::a_device_without_the_strict_driver
    concurrency::many_threads_download_one_batch
    memory::results_and_columns_outlive_their_device
    memory::trim_gives_back
    merge::dictionaries_become
    properties::batches
    properties::with_no_pinned_memory
    streams::a_stream_may_outlive
    streams::random_streams
    types::every_leaf_type
)
SANITIZED_POLARS=(
    memory::the_pinned_block
    properties::random_frames
)
MEMCHECK=(compute-sanitizer --tool memcheck --leak-check full --error-exitcode 99)

misuse() {
    echo "run-bundle.sh: $*" >&2
    usage >&2
    exit 2
}

output=results scale='' limit=600 steps=()
while (($#)); do
    case $1 in
        test | sanitize | bench | peers | criterion) steps+=("$1") ;;
        --output | --scale | --limit)
            [[ -n ${2:-} ]] || misuse "$1 needs a value"
            printf -v "${1#--}" %s "$2"
            shift
            ;;
        -h | --help) usage && exit ;;
        *) misuse "no such step or option: $1" ;;
    esac
    shift
done
[[ $limit =~ ^[1-9][0-9]*$ ]] || misuse "--limit must be a whole number, 1 or more"
((${#steps[@]})) || steps=(test sanitize bench peers)

root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
[[ -x $root/bin/pinframe ]] || misuse "run the copy in the bundle that scripts/bundle.sh makes"
mkdir -p "$output" && output=$(cd "$output" && pwd) && cd "$root" || exit 1

export PINFRAME_DEVICE=${PINFRAME_DEVICE:-cuda:0}
export PINFRAME_ROOT=$root PINFRAME_BIN=$root/bin/pinframe
[[ ! -d test-data ]] || export PINFRAME_TEST_DATA=$root/test-data
PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin

# check LABEL COMMAND...
# Appends the command's output to the step's log, or its standard output to $results if that is
# set. A failure shows the end of the log and fails the step.
check() {
    local label=$1 started=$SECONDS status verdict
    shift
    echo "== $label: $*" >>"$log"
    timeout --foreground --kill-after=10 "$limit" "$@" >>"${results:-$log}" 2>>"$log"
    status=$?
    case $status in
        0) verdict=ok ;;
        124) verdict="stopped at the limit" ;;
        127) verdict="$1 or a library that it needs is missing" ;;
        *) verdict="exit status $status" ;;
    esac
    echo "$step: $label: $verdict ($((SECONDS - started)) s)"
    if ((status != 0)); then
        tail -n 25 "$log" | cut -c 1-200
        failures+=("$label")
    fi
}

step_test() {
    local binary
    for binary in tests/*; do
        check "${binary#tests/}" "$binary"
    done
    for binary in examples/*; do
        check "$binary" "$binary"
    done
    grep '^test result' "$log"
}

# sanitize_tests BINARY FILTER...
sanitize_tests() {
    local binary=$1 listed name
    shift
    # A filter that matches nothing would pass in silence.
    listed=$("tests/$binary" --list)
    for name; do
        [[ $listed == *"$name"* ]] || failures+=("no test is called $name")
    done
    PINFRAME_TEST_CASES=5 check "$binary" "${MEMCHECK[@]}" "tests/$binary" "$@"
}

step_sanitize() {
    local via
    sanitize_tests suite "${SANITIZED_SUITE[@]}"
    sanitize_tests polars "${SANITIZED_POLARS[@]}"
    for via in arrow polars; do
        check "roundtrip via $via" \
            "${MEMCHECK[@]}" bin/pinframe roundtrip datasets/flights.parquet --via "$via"
    done
    grep -E '^test result|(ERROR|LEAK) SUMMARY' "$log"
}

step_bench() {
    local figures=$output/bench.jsonl
    : >"$figures"
    check doctor bin/pinframe doctor
    results=$figures check cases bin/pinframe bench --json ${scale:+--scale "$scale"}
}

step_peers() {
    local figures=$output/peers.jsonl
    : >"$figures"
    results=$figures check cases \
        python3 benches/peers.py --device "$PINFRAME_DEVICE" ${scale:+--scale "$scale"}
}

step_criterion() {
    [[ -z $scale ]] || local -x PINFRAME_BENCH_SCALE=$scale
    CRITERION_HOME=$root/criterion check transfer benches/transfer --bench --discard-baseline
}

summary=("pinframe $(<REVISION) on $PINFRAME_DEVICE, logs in $output")
exit_status=0
for step in "${steps[@]}"; do
    log=$output/$step.log step_started=$SECONDS failures=() results='' outcome=ok
    : >"$log" || exit 1
    "step_$step"
    if ((${#failures[@]})); then
        printf -v outcome '%s, ' "${failures[@]}"
        outcome="FAILED: ${outcome%, }" exit_status=1
    fi
    summary+=("$(printf '%-10s %4d s  %s' "$step" $((SECONDS - step_started)) "$outcome")")
done
echo
printf '%s\n' "${summary[@]}" | tee "$output/summary.txt"
((exit_status == 0))
