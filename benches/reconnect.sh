#!/usr/bin/env bash
# Kills a hub under a fleet, and prints how long the fleet takes to join the next one, and how many
# of those connections its history has. Needs a release build, two CPUs and jq.
#
#   benches/reconnect.sh [ROUNDS [ROBOTS [OTHER_FLOWHUB]]]
#
# With another `flowhub` program, such as an earlier release's, the two take turns.
# shellcheck source=benches/common.sh
source "$(dirname "$0")/common.sh"

rounds=${1:-3} robots=${2:-10000} other=${3:-}

start_hub() {
    taskset -c "$hub_cpu" "$flowhub" serve --listen "$1" --http off --shards 1 --log-level error &
    hub=$!
}

# The command that asks has a connection too.
await_fleet() {
    local give_up=$((SECONDS + 30))
    until (($(taskset -c "$load_cpu" "$flowhub" stats --json | jq .connections) > robots)); do
        ((SECONDS < give_up)) || { echo "the fleet has not joined in 30 s" >&2 && exit 1; }
        sleep 0.1
    done
}

measure() {
    local flowhub=$1 hub address began millis since events=null
    rm -rf "$FLOWHUB_STATE_DIR" "$work/load.toml"
    start_hub 127.0.0.1:0
    address=$("$flowhub" ping | cut -d' ' -f1)
    "$flowhub" enroll 'load-*' --role operator --out "$work/load.toml" >/dev/null 2>&1
    taskset -c "$load_cpu" "$bin/flowhub-loadgen" run fleet --robots "$robots" --rate 0.1 --duration 2m \
        --hub "$address" --credential "$work/load.toml" >/dev/null 2>&1 &
    await_fleet
    kill -KILL "$hub"
    wait "$hub" 2>/dev/null || true
    # Every robot has noticed by then, and is trying again.
    sleep 2
    since=$(date -u +%FT%T.%NZ) began=$(date +%s%3N)
    start_hub "$address"
    await_fleet
    millis=$(($(date +%s%3N) - began))
    if [[ $flowhub == "$bin/flowhub" ]]; then
        sleep 1
        events=$("$flowhub" events --since "$since" --json |
            jq -s 'map(select(.kind == "connected" and (.client | startswith("load-"))).client) | unique | length')
    fi
    echo "{\"program\": \"$flowhub\", \"millis\": $millis, \"clients_in_history\": $events}"
    stop_jobs
}

for ((round = 0; round < rounds; round++)); do
    measure "$bin/flowhub"
    [[ -z $other ]] || measure "$other"
done
