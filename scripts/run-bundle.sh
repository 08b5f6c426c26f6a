#!/usr/bin/env bash
# Tests and measures pinframe from the root of a bundle that scripts/bundle.sh made.
# There is no `set -e`: a check that fails should not cost the results of the later ones.
set -uo pipefail

usage() {
    cat <<'END'
Usage: run-bundle.sh [--output FOLDER] [--scale S] [--cases "A B"] [--limit SECONDS] [STEP...]

Steps, by default all but criterion:
  test       Every test binary and example
  python     The Python package's tests, with the libraries that python3 has
  soak       The service's load and the library's soak at the same time, for 2 minutes with sizes
             up to 1 GiB, or as PINFRAME_SOAK_SECONDS and PINFRAME_SOAK_MAX_BYTES say; then the
             soak of mixed work for as long
  sanitize   compute-sanitizer's memcheck on a selection of the tests, a short soak and two round
             trips, and its memcheck and racecheck on the kernels
  bench      pinframe doctor, then pinframe bench into bench.jsonl
  peers      The Python package, PyTorch and CuPy into peers.jsonl, other loaders on bench's files
             into load-peers.jsonl, questions into queries.jsonl, and epochs into training.jsonl
  criterion  The criterion benches

  --output FOLDER  Where the results and each step's STEP.log go [default: results]
  --scale S        Shrink the benchmarks' workloads to this share
  --cases "A B"    The cases of the step bench [default: all]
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
    medium::random_batches
    memory::results_and_columns_outlive_their_device
    memory::trim_gives_back
    merge::dictionaries_become
    packing::ordinary_columns
    packing::random_batches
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
SANITIZED_COMPUTE=(
    dictionaries::
    matrix::
    reshape::chains_of_operations
    reshape::millions_of_rows
)
SANITIZED_EXCHANGE=(
    c_device::random_slices
    cudf::large_lists
    devices::random_slices
    sparse::random_matrices
)
GPU_EXAMPLES=(examples/kernel examples/out_of_core)

misuse() {
    echo "run-bundle.sh: $*" >&2
    usage >&2
    exit 2
}

output=results scale='' cases='' limit=600 steps=()
while (($#)); do
    case $1 in
        test | python | soak | sanitize | bench | peers | criterion) steps+=("$1") ;;
        --output | --scale | --cases | --limit)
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
((${#steps[@]})) || steps=(test python soak sanitize bench peers)

root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
[[ -x $root/bin/pinframe ]] || misuse "run the copy in the bundle that scripts/bundle.sh makes"
mkdir -p "$output" && output=$(cd "$output" && pwd) && cd "$root" || exit 1

export PINFRAME_DEVICE=${PINFRAME_DEVICE:-cuda:0}
export PINFRAME_ROOT=$root PINFRAME_BIN=$root/bin/pinframe
# A bundle whose release lacks Polars has a debug build that does not.
[[ ! -x debug/pinframe ]] || PINFRAME_BIN=$root/debug/pinframe
[[ ! -d test-data ]] || export PINFRAME_TEST_DATA=$root/test-data
PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin

# The load cases write their files here, and the peers read them.
files=$(mktemp -d) && packages=$(mktemp -d) || exit 1
trap 'rm -rf "$files" "$packages"' EXIT
export PYTHONPATH=$packages${PYTHONPATH:+:$PYTHONPATH}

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
    return "$status"
}

# skip LABEL REASON
skip() {
    echo "$step: $1: skipped, since $2" | tee -a "$log"
    skips+=("$1")
}

# runs_here EXAMPLE
# Fails, and says that the example is skipped, if it needs a GPU and the device is the host.
runs_here() {
    [[ $PINFRAME_DEVICE == host && " ${GPU_EXAMPLES[*]} " == *" $1 "* ]] || return 0
    skip "$1" "it needs a GPU"
    return 1
}

step_test() {
    local binary options
    for binary in tests/*; do
        options=()
        if [[ $binary == tests/service ]] && ! command -v cc >/dev/null; then
            skip "service nvtx" "it needs cc"
            options=(--skip nvtx::)
        elif [[ $binary == tests/exchange ]] && ! command -v cc >/dev/null; then
            skip "exchange peer" "it needs cc"
            options=(--skip peer::)
        fi
        check "${binary#tests/}" "$binary" "${options[@]}"
    done
    for binary in examples/*; do
        # The step python runs the examples that are in Python.
        [[ -f $binary && -x $binary ]] || continue
        if [[ $binary == examples/service ]]; then
            skip "$binary" "it never ends; tests/service runs its code, signals included"
        elif runs_here "$binary"; then
            check "$binary" "$binary"
        fi
    done
    if python3 -c 'import duckdb, h5py, pandas, polars, pyarrow, pytest' 2>/dev/null; then
        check readers python3 -m pytest --quiet -rs readers
    else
        skip readers "it needs DuckDB, h5py, pandas, Polars, pyarrow and pytest"
    fi
    while read -r binary; do
        skip "$binary" "the bundle was made without it"
    done <OMITTED
    grep -E '^(test result|[0-9]+ (passed|failed))' "$log"
}

# install_wheel LABEL
# Fails, and says that LABEL is skipped, if the bundle has none.
install_wheel() {
    [[ -d python ]] || { skip "$1" "the bundle was made without a wheel" && return 1; }
    [[ -d $packages/pinframe ]] ||
        check wheel python3 -m pip install --quiet --no-index --target "$packages" python/*.whl
}

step_python() {
    install_wheel pytest && check pytest python3 -m pytest --quiet python/tests && tail -n 1 "$log"
}

# expect_tests BINARY FILTER...
# A filter that matches nothing would pass in silence.
expect_tests() {
    local listed name
    listed=$("tests/$1" --list)
    for name in "${@:2}"; do
        [[ $listed == *"$name"* ]] || failures+=("no test is called $name")
    done
}

step_soak() {
    local -x PINFRAME_SOAK_SECONDS=${PINFRAME_SOAK_SECONDS:-120}
    local -x PINFRAME_SOAK_MAX_BYTES=${PINFRAME_SOAK_MAX_BYTES:-$((1 << 30))}
    local service_log=$output/soak-service.log service
    expect_tests service load::
    expect_tests busy soak::
    : >"$service_log"
    log=$service_log check "service load" tests/service load:: --nocapture &
    service=$!
    check "busy soak" tests/busy soak:: --nocapture
    wait "$service" || failures+=("service load")
    cat "$service_log" >>"$log" && rm "$service_log"
    PINFRAME_SOAK_FILE_ROWS=${PINFRAME_SOAK_FILE_ROWS:-2000000} check "mixed soak" tests/soak --nocapture
    grep -Ev '^(== |running |$)' "$log" | tail -n 20
}

# sanitize TOOL LABEL COMMAND...
sanitize() {
    local tool=$1 label=$2 options=(--error-exitcode 99)
    shift 2
    [[ $tool != memcheck ]] || options+=(--leak-check full)
    # The soak fills the driver's pool to its limit, and fails by itself on any other refusal.
    [[ $label != "busy soak" ]] || options+=(--report-api-errors no)
    check "$tool of $label" compute-sanitizer --tool "$tool" "${options[@]}" "$@"
}

# sanitize_tests TOOL BINARY [FILTER...]
sanitize_tests() {
    local tool=$1 binary=$2 label=$2
    shift 2
    (($# != 1)) || label+=" ${1%::}"
    expect_tests "$binary" "$@"
    sanitize "$tool" "$label" "tests/$binary" "$@"
}

step_sanitize() {
    local via tool
    local -x PINFRAME_TEST_CASES=5
    sanitize_tests memcheck suite "${SANITIZED_SUITE[@]}"
    sanitize_tests memcheck polars "${SANITIZED_POLARS[@]}"
    PINFRAME_SOAK_SECONDS=5 PINFRAME_SOAK_MAX_BYTES=$((8 << 20)) sanitize_tests memcheck busy soak::
    for via in arrow polars; do
        sanitize memcheck "roundtrip via $via" \
            "$PINFRAME_BIN" roundtrip datasets/flights.parquet --via "$via"
    done

    PINFRAME_TEST_CASES=3
    for tool in memcheck racecheck; do
        sanitize_tests "$tool" kernels twins::
        sanitize_tests "$tool" suite medium::every_layout medium::many_short
        sanitize_tests "$tool" loading pages::values::random pages::snappy::random
        sanitize_tests "$tool" unit-lib codec::tests::the_kernels
        runs_here examples/kernel && sanitize "$tool" examples/kernel examples/kernel
    done
    # libtest-mimic takes one filter.
    # A forgotten loan leaks, as it may.
    sanitize memcheck "kernels loans" tests/kernels loans:: --skip a_forgotten_loan
    sanitize_tests memcheck kernels untrusted::
    sanitize_tests memcheck exchange "${SANITIZED_EXCHANGE[@]}"
    sanitize_tests memcheck loading choices:: spilling::
    sanitize_tests memcheck loading pages::damage:: pages::snappy::streams
    sanitize_tests memcheck compute "${SANITIZED_COMPUTE[@]}"
    grep -E '^test result|(ERROR|LEAK|RACECHECK) SUMMARY' "$log"
}

step_bench() {
    local figures=$output/bench.jsonl names
    read -ra names <<<"$cases"
    : >"$figures"
    check doctor bin/pinframe doctor
    results=$figures check cases bin/pinframe bench --json --files "$files" \
        ${scale:+--scale "$scale"} "${names[@]}"
}

step_peers() {
    local figures=$output/peers.jsonl
    : >"$figures"
    : >"$output/load-peers.jsonl"
    install_wheel cases && results=$figures check cases \
        python3 benches/peers.py --device "$PINFRAME_DEVICE" ${scale:+--scale "$scale"}
    results=$output/load-peers.jsonl check loads python3 benches/load_peers.py "$files"
    : >"$output/queries.jsonl"
    : >"$output/training.jsonl"
    install_wheel queries && results=$output/queries.jsonl check queries \
        python3 benches/queries.py "$files"
    install_wheel training && results=$output/training.jsonl check training \
        python3 benches/training.py ${scale:+--scale "$scale"}
}

step_criterion() {
    [[ -z $scale ]] || local -x PINFRAME_BENCH_SCALE=$scale
    CRITERION_HOME=$root/criterion check calls benches/calls --bench --discard-baseline
}

summary=("pinframe $(<REVISION) on $PINFRAME_DEVICE, logs in $output")
exit_status=0
for step in "${steps[@]}"; do
    log=$output/$step.log step_started=$SECONDS failures=() skips=() results='' outcome=ok
    : >"$log" || exit 1
    "step_$step"
    if ((${#failures[@]})); then
        printf -v outcome '%s, ' "${failures[@]}"
        outcome="FAILED: ${outcome%, }" exit_status=1
    fi
    ((${#skips[@]} == 0)) || outcome+=" (${#skips[@]} skipped)"
    summary+=("$(printf '%-10s %4d s  %s' "$step" $((SECONDS - step_started)) "$outcome")")
done
echo
printf '%s\n' "${summary[@]}" | tee "$output/summary.txt"
((exit_status == 0))
