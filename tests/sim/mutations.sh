#!/usr/bin/env bash
# Shows that the simulator can fail: breaks one check at a time in a copy of the source, and
# demands that a random run notices, with the right complaint.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$PWD/target/mutations
export CARGO_INCREMENTAL=1
mkdir -p "$work/tree"

# Takes the check's name, the complaint, a file, and pairs of old and new text. TEST and SEEDS choose
# another run than the usual.
mutate() {
    local name=$1 complaint=$2 file=$work/tree/$3 source
    shift 3
    git ls-files -zco --exclude-standard | tar -c --null --ignore-failed-read -T - | tar -x -m -C "$work/tree"
    source=$(<"$file")
    while (($#)); do
        [[ $source == *"$1"* ]] || { echo "$name: the source no longer has: $1" >&2; exit 1; }
        source=${source/"$1"/"$2"}
        shift 2
    done
    printf '%s\n' "$source" >"$file"
    (cd "$work/tree" && FLOWHUB_SEEDS=${SEEDS:-0..300} cargo test --locked --target-dir "$work" \
        -p flowhub --test sim -- --exact "${TEST:-chaos::chaos}") >"$work/log" 2>&1 || true
    grep -m1 -E "$complaint" "$work/log" || { cat "$work/log"; echo "$name: not caught" >&2; exit 1; }
}

mutate dedup 'duplicate or out-of-order message was delivered' src/flow/dedup.rs \
    'Some(_) => Seen::Late,' 'Some(_) => Seen::Fresh,' \
    'let step = sequence - self.newest;' 'let step = sequence.saturating_sub(self.newest).max(1);'
mutate TTL 'stale message was delivered' src/flow/mod.rs \
    'now > self.expiry(origin)' 'now > self.expiry(origin).plus_nanos(50_000_000)'
mutate clock 'stale message was delivered|an age of .* was given as' src/time.rs \
    'kernel(ClockId::MonotonicRaw)' 'kernel(ClockId::Monotonic)'
mutate epoch 'delivered on the wrong flow|damaged message was delivered|more was received than sent' \
    src/session/receive.rs \
    'flow.id == id && flow.connection == connection' 'flow.connection == connection'
TEST=stored::kills SEEDS=0..8 mutate sync 'a confirmed (message|acknowledgement) was lost' \
    src/store/mod.rs \
    'archive.save(sql, time)' 'archive.save(sql, time)?; self.confirm_written(disk, now)'
