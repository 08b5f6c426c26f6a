#!/usr/bin/env bash
# Runs the fair cases under each switch of src/transfer/trial.rs, with the usual way first and last.
#   scripts/compare-sharing.sh path/to/pinframe [more arguments of `bench`] > trials.jsonl
set -euo pipefail
command=$1
shift

try() {
    local case=$1 switches=$2 variables=() switch
    shift 2
    for switch in $switches; do variables+=("TRIAL_$switch"); done
    echo "== $case $switches" >&2
    env "${variables[@]}" "$command" bench --json "$case" "$@" | sed "s/^{/{\"trial\":\"$switches\",/"
}

for switches in "" PROFILE=1 REFILL=1 NO_WAY=1 PIECE_KIB=5120 "PIECE_KIB=5120 REFILL=1" \
    KERNEL=1 "KERNEL=1 PIECE_KIB=16384" ""; do
    try fair-download "$switches" "$@"
done
for switches in "" PROFILE=1 PIECE_KIB=1024 "PIECE_KIB=1024 REFILL=1" WORKERS=8 WORKERS=11 \
    KERNEL=1 "KERNEL=1 WORKERS=11" ""; do
    try fair-upload "$switches" "$@"
done
