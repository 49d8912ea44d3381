#!/usr/bin/env bash
# Has a released build write each kind of file that it stores, for released.rs to open. The keys
# in them are of a hub that exists only for that test.
#
#   tests/operate/released/make.sh FLOWHUB
set -euo pipefail
flowhub=$(realpath "$1")
out=$(realpath "$(dirname "$0")")/$("$flowhub" --version | cut -d' ' -f2)
mkdir "$out"
cd "$out"
unset "${!FLOWHUB_@}"
export FLOWHUB_STATE_DIR=state FLOWHUB_WAIT=30s
log=$(mktemp)
trap 'rm "$log"' EXIT

"$flowhub" serve --listen 127.0.0.1:0 --r2r 127.0.0.1:0 --http off --shards 1 2>"$log" &
hub=$!
trap 'kill "$hub"; wait "$hub"; rm "$log" state/hub.lock' EXIT
"$flowhub" ping
"$flowhub" enroll amr-7 --out amr-7.toml
"$flowhub" enroll gone --out gone.toml
"$flowhub" revoke gone
"$flowhub" hold amr-7

"$flowhub" r2r enroll ACME000000000000000001 --out unit.toml --functions lift
node=$(grep -oP ' is at \K[^,]+' "$log")
"$flowhub" r2r unit --secret unit.toml --node "$node" --commands <<<'alarm 0x1001 stuck'

"$flowhub" --credential amr-7.toml pub map 'as released' --latched
"$flowhub" record /amr-7/map --count 1 --out map.mcap
"$flowhub" backup --out hub.backup
