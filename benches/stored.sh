#!/usr/bin/env bash
# Fills a store with 200 B messages, and prints how long a hub then takes from its start to the first
# stored message, and its peak memory. Needs a release build, and room for the store.
#
#   benches/stored.sh [SIZE...]     # 50MB and 5GB by default
set -euo pipefail
cd "$(dirname "$0")/.."

flowhub=${CARGO_TARGET_DIR:-target}/release/flowhub
work=$(mktemp -d)
export FLOWHUB_STATE_DIR=$work/state FLOWHUB_WAIT=30s
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$work"' EXIT

start() {
    "$flowhub" serve --listen 127.0.0.1:0 --http off --shards 1 --log-level error &
    hub=$!
}

stop() {
    kill "$hub"
    wait "$hub" || true
}

peak() { awk '/VmHWM/ { printf "%.1f MB", $2 * 1024 / 1e6 }' "/proc/$hub/status"; }

(($#)) || set -- 50MB 5GB
for size in "$@"; do
    rm -rf "$FLOWHUB_STATE_DIR"
    start
    head -c "$size" < <(yes "$(printf '%0200d' 0)") | "$flowhub" pub /amr-7/faults --stored
    echo "$size: a file of $(du -h --si "$FLOWHUB_STATE_DIR/stored.db" | cut -f1), $(peak) while it was filled"
    stop
    for _ in 1 2 3; do
        began=$(date +%s%N)
        start
        "$flowhub" sub /amr-7/faults --from start --count 1 >/dev/null 2>&1
        echo "$size: first message after $((($(date +%s%N) - began) / 1000000)) ms, $(peak)"
        stop
    done
done
