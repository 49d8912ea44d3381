#!/usr/bin/env bash
# Holds a hub to a share of one core, measures what it can take, and offers it twice that with churn.
# Needs jq, and root for the control group.
#
#   tests/soak/run.sh [SECONDS [PERCENT_OF_A_CORE]]
#
# HUB and LOADGEN name binaries to use in place of a release build.
set -euo pipefail
cd "$(dirname "$0")/../.."

seconds=${1:-1200} percent=${2:-10}
bin=${CARGO_TARGET_DIR:-target}/release
[[ -n ${HUB:-} && -n ${LOADGEN:-} ]] || cargo build --locked --release
flowhub=${HUB:-$bin/flowhub} loadgen=${LOADGEN:-$bin/flowhub-loadgen}
work=$(mktemp -d)
unset "${!FLOWHUB_@}"
export FLOWHUB_STATE_DIR=$work/state FLOWHUB_WAIT=30s

cgroups=/sys/fs/cgroup
[[ -e $cgroups/cgroup.controllers ]] || cgroups+=/cpu
group=$cgroups/flowhub-soak-$$
mkdir "$group"
trap 'kill $(jobs -pr) 2>/dev/null || true; wait; rmdir "$group"; rm -rf "$work/state"' EXIT
echo "the reports and the hub's log are in $work" >&2

# The kernel's least quota is 1 ms. The weight gets the hub its share on a busy machine.
period=$((100000 / percent))
if [[ -e $group/cpu.max ]]; then
    echo "1000 $period" >"$group/cpu.max"
    echo 800 >"$group/cpu.weight"
else
    echo "$period" >"$group/cpu.cfs_period_us"
    echo 1000 >"$group/cpu.cfs_quota_us"
    echo 8192 >"$group/cpu.shares"
fi

start_hub() {
    "$flowhub" serve --config tests/soak/hub.toml 2>"$work/hub.log" &
    hub=$!
    echo "$hub" >"$group/cgroup.procs"
    address=$("$flowhub" ping | cut -d' ' -f1)
}

start_hub
"$flowhub" enroll 'load-*' --role operator --out "$work/state/load.toml" >/dev/null 2>&1

# Runs the fleet with poses at $1 Hz for $2 seconds, after a warm-up of $3.
load() {
    sed "/\"pose\"/s/rate = 1,/rate = $1,/" tests/soak/fleet.toml >"$work/fleet.toml"
    exec "$loadgen" run "$work/fleet.toml" --hub "$address" --credential "$work/state/load.toml" \
        --duration "$2s" --warm-up "$3s" --threads 1 --json
}

# Waits for the hub to notice that its clients have gone, and prints its counters.
idle_stats() {
    for _ in {1..15}; do
        "$flowhub" stats --json | jq -e 'select(.shards[0].connections == 1)' && return
        sleep 2
    done
    "$flowhub" stats --json
}

# What it can take is the most that it delivers as the load doubles, until half is lost.
for ((rate = 16; ; rate *= 2)); do
    (load "$rate" 5 5) | tee -a "$work/trials.json" | jq -e '.loss_percent < 50' >/dev/null || break
done
# The margin allows for a hub that does a little more over a long run than in a trial.
capacity=$(jq -s 'map(.delivered_per_second) | max | round' "$work/trials.json")
rate=$(jq -s --argjson rate "$rate" --argjson capacity "$capacity" \
    'last | 2.4 * $capacity / (.expected / .seconds) * $rate | ceil' "$work/trials.json")
echo "the hub delivers at most $capacity a second; poses will be sent at $rate Hz" >&2
# A leak could hide in memory that the trials have freed.
kill "$hub"
wait "$hub"
start_hub
idle_stats >"$work/before.json"

# Numbered commands, 20 a second, show the longest time for which none arrived.
"$flowhub" sub /probe/cmd_vel >"$work/probe" 2>"$work/sub.log" &
listener=$!
"$flowhub" pub /probe/cmd_vel --rate 20 < <(seq $((seconds * 20))) 2>"$work/pub.log" &
commander=$!
load "$rate" "$seconds" 0 >"$work/run.json" &
generator=$!
while kill -0 "$generator" 2>/dev/null; do
    awk '/^VmRSS/ { print $2 }' "/proc/$hub/status" >>"$work/resident"
    sleep 1
done
wait "$generator"
# It fails if any command expired unsent, which the verdict weighs.
wait "$commander" || true
kill "$listener"
idle_stats >"$work/after.json"

jq -rn -f tests/soak/judge.jq --argjson capacity "$capacity" --argjson probes $((seconds * 20)) \
    --slurpfile run "$work/run.json" --slurpfile resident "$work/resident" \
    --slurpfile before "$work/before.json" --slurpfile after "$work/after.json" \
    --slurpfile probe <(awk '{ print $NF }' "$work/probe") | tee "$work/verdict"
! grep -q '^FAIL' "$work/verdict"
