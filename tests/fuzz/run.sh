#!/usr/bin/env bash
# Runs fuzz targets side by side under libFuzzer, by default all of them for ten minutes. It needs a
# C++ compiler. Corpora, logs and findings stay in target/fuzz.
#
#   tests/fuzz/run.sh [SECONDS [TARGET...]]
set -euo pipefail
cd "$(dirname "$0")/../.."

seconds=${1:-600} targets=("${@:2}")
((${#targets[@]})) || targets=(wire r2r_wire files hub link node loadgen)
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$PWD/target}
crate=$PWD/tests/fuzz/libfuzzer out=$CARGO_TARGET_DIR/fuzz

if [[ -z ${FUZZER:-} ]]; then
    cp Cargo.lock "$crate"
    RUSTC_WRAPPER=$crate/instrument.sh cargo build --manifest-path "$crate/Cargo.toml"
fi

# The node's registry syncs its writes, which would leave the fuzzer waiting on a disk.
TMPDIR=$(mktemp -d -p /dev/shm)
export TMPDIR TIMEFORMAT='cpu: %U %S'
trap 'rm -rf "$TMPDIR"' EXIT

jobs=()
for target in "${targets[@]}"; do
    mkdir -p "$out/$target"
    { time FUZZ_TARGET=$target FUZZ_CORPUS=$out/$target "${FUZZER:-$CARGO_TARGET_DIR/debug/flowhub-fuzz}" \
        "$out/$target" -max_total_time="$seconds" -max_len=4096 -timeout=60 -print_final_stats=1 \
        -artifact_prefix="$out/$target-"; } 2>"$out/$target.log" &
    jobs+=($!)
done

status=0
for index in "${!targets[@]}"; do
    log=$out/${targets[index]}.log
    wait "${jobs[index]}" || { status=1 && grep -aE -A2 'panicked|ERROR|Test unit' "$log" | cut -c1-400; }
    awk -v target="${targets[index]}" '
        $3 == "cov:" { edges = $4 }
        /number_of_executed_units/ { runs = $2 }
        /^cpu:/ { printf "%s: %d executions, %d s of CPU, %d edges\n", target, runs, $2 + $3, edges }' "$log"
done
exit $status
