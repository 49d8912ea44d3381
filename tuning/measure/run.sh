#!/usr/bin/env bash
# Measures what some settings do, in a network namespace of its own. It changes nothing outside it.
# Needs root, cc, jq, tc and a release build.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
loadgen=${LOADGEN:-$here/../../target/release/flowhub-loadgen}

if [[ ! ${1:-} =~ ^(buffers|neighbour|priority)$ ]]; then
    echo "usage: run.sh buffers|neighbour|priority [REPEATS]" >&2
    exit 1
fi
[[ ${3:-} == inside ]] || exec unshare --net "$0" "$1" "${2:-3}" inside
[[ $(ip -o link show up) == "" ]] || { echo "not in a fresh network namespace" >&2 && exit 1; }
ip link set lo up
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
# The generator gives its hub the first CPU that it may use.
hub_cpu=$(awk '/^Cpus_allowed_list/ { print $2 + 0 }' /proc/self/status)

# report LABEL PART ARGUMENTS...: one run, and the figures under the jq path PART.
report() {
    local label=$1 part=$2
    shift 2
    "$loadgen" run "$@" --duration 2s --json 2>"$scratch/log" >"$scratch/run.json" ||
        [[ -s $scratch/run.json ]] || { cat "$scratch/log" >&2 && return 1; }
    jq -r --arg name "$label" "[\$name, ($part | .loss_percent, .latency_us.p50, .latency_us.p99), .valid] | @tsv" \
        "$scratch/run.json"
}

beside_busy_process() {
    taskset -c "$hub_cpu" timeout 60 sh -c 'while :; do :; done' &
    local busy=$! status=0
    "$@" || status=$?
    kill "$busy"
    return "$status"
}

buffers() {
    [[ -e $scratch/small.so ]] || cc -Wall -Werror -shared -fPIC -o "$scratch/small.so" "$here/small-buffers.c"
    report "4 MiB" . fleet
    LD_PRELOAD=$scratch/small.so report "208 KiB" . fleet
    beside_busy_process report "4 MiB, shared CPU" . fleet
    LD_PRELOAD=$scratch/small.so beside_busy_process report "208 KiB, shared CPU" . fleet
}

neighbour() {
    report "command, own CPU" . command
    beside_busy_process report "command, shared CPU" . command
}

priority() {
    local commands='.flows[] | select(.name == "operator/cmd_vel")'
    "$here/../prioritize.sh" lo 20 >"$scratch/undo.sh"
    report "commands first" "$commands" "$here/slow-link.toml"
    tc filter del dev lo parent 1:
    report "one queue" "$commands" "$here/slow-link.toml"
    sh "$scratch/undo.sh"
}

printf 'case\tloss %%\tp50 us\tp99 us\tvalid\n'
for _ in $(seq "$2"); do
    case $1 in
    buffers) buffers ;;
    neighbour) neighbour ;;
    priority) priority ;;
    esac
done
