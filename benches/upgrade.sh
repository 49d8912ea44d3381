#!/usr/bin/env bash
# Times an R2R upgrade of 20 units with AES-GCM, and the same bytes on one reliable flow to as many
# subscribers. It prints the megabytes a second of each, in three alternating rounds.
# Build first: cargo build --release
set -euo pipefail
flowhub=$(realpath "${FLOWHUB:-${CARGO_TARGET_DIR:-$(dirname "$0")/../target}/release/flowhub}")
units=20 bytes=16000000 node=127.0.0.1:${R2R_PORT:-16471}
scratch=$(mktemp -d -p /dev/shm)
trap 'kill $(jobs -p); wait; rm -rf "$scratch"' EXIT
cd "$scratch"
export FLOWHUB_STATE_DIR=$scratch/state

"$flowhub" serve --listen 127.0.0.1:0 --http off --shards 1 --r2r "$node" 2>/dev/null &
"$flowhub" ping >/dev/null
for unit in $(seq $units); do
    "$flowhub" r2r enroll "$(printf 'ACME%018d' "$unit")" --out "$unit.toml" >/dev/null
    "$flowhub" r2r unit --secret "$unit.toml" --node "$node" --cipher aes-gcm &>/dev/null &
done
sleep 1
ids=$("$flowhub" r2r units --json | jq -r '[.. | .id? // empty] | join(",")')

report() { awk -v what="$1" -v bytes=$((units * bytes)) -v from="$2" -v to="$EPOCHREALTIME" \
    'BEGIN { printf "%s: %.0f MB/s\n", what, bytes / (to - from) / 1e6 }'; }

for round in 1 2 3; do
    head -c $bytes /dev/urandom >package
    started=$EPOCHREALTIME
    [[ $("$flowhub" r2r upgrade "$ids" package | wc -l) == "$units" ]]
    report upgrade "$started"

    subscribers=()
    for unit in $(seq $units); do
        "$flowhub" sub "/fleet/package-$round" --count 1 --raw >"$unit.received" 2>/dev/null &
        subscribers+=($!)
    done
    sleep 0.5
    started=$EPOCHREALTIME
    "$flowhub" pub "/fleet/package-$round" --file package
    wait "${subscribers[@]}"
    report 'reliable flow' "$started"
    cmp package "$units.received"
done
