#!/usr/bin/env bash
# Compares the C library with the Rust one, from publish to receive, in alternating runs.
# Build first: cargo build --release && cargo build --release -p flowhub-c --lib --example flood
set -euo pipefail
cd "$(dirname "$0")/.."
built=${CARGO_TARGET_DIR:-$PWD/../../target}/release
scratch=$(mktemp -d)
trap 'kill $(jobs -p); wait; rm -rf "$scratch"' EXIT
export FLOWHUB_STATE_DIR=$scratch/state

"$built/flowhub" serve --listen 127.0.0.1:0 --http off --shards 1 2>/dev/null &
cc -O2 -Iinclude benches/flood.c "$built/libflowhub_c.a" -pthread -lm -o "$scratch/flood"
"$built/flowhub" ping >/dev/null

median() { printf '%s\n' "$@" | sort -n | sed -n 2p; }

echo '| Bytes | In each call | Rust, messages a second | C | Rust over C |'
echo '|--:|--:|--:|--:|--:|'
for shape in '64 2000000 1' '64 10000000 1024' '100000 10000 1'; do
    read -r bytes messages at_once <<<"$shape"
    rust=() c=()
    for _ in 1 2 3; do
        rust+=("$("$built/examples/flood" "$bytes" "$messages" "$at_once")")
        c+=("$("$scratch/flood" "$bytes" "$messages" "$at_once")")
    done
    awk -v head="| $bytes | $at_once" -v rust="$(median "${rust[@]}")" -v c="$(median "${c[@]}")" \
        'BEGIN { printf "%s | %d | %d | %.2f |\n", head, rust, c, rust / c }'
done
