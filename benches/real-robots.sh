#!/usr/bin/env bash
# Checks `capacity` against real clients. Each round asks `capacity` what a fleet with cameras
# costs, and then runs that fleet as `flowhub pub` processes, each in its own network namespace
# behind a switch. It exits with 3 if the medians are more than 25% apart.
#
#   benches/real-robots.sh [CAMERAS [ROUNDS [SECONDS]]]
#
# There are as many robots with telemetry as with a camera. It needs a release build, two idle CPUs,
# Linux 6.3 with user namespaces, ip, ethtool and jq, but no root.
PATH=$PATH:/usr/sbin
[[ -n ${IN_NAMESPACE:-} ]] || IN_NAMESPACE=1 exec unshare --user --map-root-user --net "$BASH" "$0" "$@"
# shellcheck source=benches/common.sh
source "$(dirname "$0")/common.sh"

cameras=${1:-20} rounds=${2:-3} seconds=${3:-4}
camera_hz=30 camera_bytes=100000 telemetry_hz=50 telemetry_bytes=128
taskset -cp "$load_cpu" $$ >/dev/null

# The kernel does the receive work of the devices that are made from now on on this CPU.
receive_on() { echo "printf %x $((1 << $1)) >/proc/sys/net/core/rps_default_mask"; }

# Makes machine number $1, whose CPU is $2, and sets $machine to the command that runs a program there.
add_machine() {
    local holder
    unshare --net sh -c "$(receive_on "$2"); echo >'$work/ready'; exec sleep infinity" &
    holder=$!
    read -r _ <"$work/ready"
    machine=(nsenter --target "$holder" --net taskset -c "$2")
    ip link add "port$holder" type veth peer name eth0 netns "$holder"
    ip link set "port$holder" master switch up
    "${machine[@]}" ip -batch - <<<"link set lo up
        address add 10.0.$(($1 / 250)).$(($1 % 250 + 1))/16 dev eth0
        link set eth0 up"
}

# A client's large sends leave as single packets, as they do on a real link.
add_client() {
    add_machine "$1" "$load_cpu"
    "${machine[@]}" ethtool -K eth0 tso off tx-udp-segmentation off >/dev/null
}

# The seconds so far by the clock and in the hub's threads, and the messages that the hub has sent.
totals() {
    "${console[@]}" stats --json | jq .sent
    echo "$EPOCHREALTIME"
    awk '{ sum += $1 } END { printf "%f\n", sum / 1e9 }' /proc/"$hub"/task/*/schedstat
}

measure_real() {
    local number
    rm -rf "$FLOWHUB_STATE_DIR" "$work"/{robots,console}.toml
    add_machine 0 "$hub_cpu"
    "${machine[@]}" "$bin/flowhub" serve --listen 10.0.0.1:6470 --http off --shards 1 --log-level error &
    hub=$!
    add_client 1
    local console=("${machine[@]}" "$bin/flowhub" --hub 10.0.0.1:6470)
    "${console[@]}" stats >/dev/null
    "$bin/flowhub" enroll 'robot-*' --out "$work/robots.toml" >/dev/null 2>&1
    "${console[@]}" sub '/*/data' --raw >/dev/null 2>>"$work/log" &
    for ((number = 0; number < 2 * cameras; number++)); do
        local file=camera hz=$camera_hz
        ((number < cameras)) || file=telemetry hz=$telemetry_hz
        add_client $((number + 2))
        "${machine[@]}" "$bin/flowhub" --credential "$work/robots.toml" --as "robot-$number" \
            pub data --best-effort --repeat --rate "$hz" --file "$work/$file" 2>>"$work/log" &
    done
    sleep 2
    # First the hub is left to itself. Then the interrupts between its turns are measured too.
    {
        totals && sleep "$seconds" && totals
        "$bin/flowhub-loadgen" interrupts "$hub_cpu" "${seconds}s" && totals
    } | jq -s --argjson seconds "$seconds" --argjson quiet "$quiet" '{
        rate: ((.[3] - .[0]) / (.[4] - .[1])),
        threads: ((.[5] - .[2]) / (.[4] - .[1])),
        cores: ((.[9] - .[5]) / (.[8] - .[4]) + .[6] / $seconds - $quiet) }'
    stop_jobs
}

measure_capacity() {
    local robots=$((2 * cameras))
    taskset -c "$hub_cpu,$load_cpu" "$bin/flowhub-loadgen" capacity "$work/fleet.toml" --wire --json \
        --max-robots "$robots" --want "$robots" --trial 100ms --duration "${seconds}s" 2>>"$work/log" |
        jq -e --argjson robots "$robots" 'select(.robots == $robots) | (.trials | last.run) as $run
            | { cores: .sizing.cpu_cores, threads: ($run.hub | .cpu_cores - .interrupt_cores),
                rate: $run.delivered_per_second }' || { cat "$work/log" >&2 && false; }
}

cat >"$work/fleet.toml" <<END
goal = { loss_percent = 1, p99 = "200ms" }
robot = [
    { name = "camera", count = $cameras, flow = [{ name = "data", rate = $camera_hz, size = $camera_bytes }] },
    { name = "cart", count = $cameras, flow = [{ name = "data", rate = $telemetry_hz, size = $telemetry_bytes }] },
]
console = [{ name = "console", subscribe = [{ flows = "data" }] }]
END
head -c "$camera_bytes" /dev/urandom >"$work/camera"
head -c "$telemetry_bytes" /dev/urandom >"$work/telemetry"
mkfifo "$work/ready"
sh -c "$(receive_on "$load_cpu")"
ip link add switch up type bridge
# What interrupts take with no load is left out, by the quietest of a few periods as in `capacity`.
quiet=$(for _ in 1 2 3 4; do "$bin/flowhub-loadgen" interrupts "$hub_cpu" 20ms; done | jq -s 'min / 0.02')

for ((round = 0; round < rounds; round++)); do
    measure_capacity >>"$work/capacity"
    measure_real >>"$work/real"
done

jq -rn --slurpfile capacity "$work/capacity" --slurpfile real "$work/real" '
    def median(figure): map(figure) | sort | (.[(length - 1) / 2 | floor] + .[length / 2 | floor]) / 2;
    def ratio(figure): ($capacity | median(figure)) / ($real | median(figure));
    def short: . * 1000 | round / 1000;
    def row(name; figure):
        "\(name): \($capacity | median(figure) | short) by capacity, \($real | median(figure) | short) real, ratio \(ratio(figure) | short)";
    row("deliveries a second"; .rate),
    row("cores in the threads of the hub"; .threads),
    row("cores with the work of receiving"; .cores),
    if [ratio(.cores), ratio(.rate)] | all(. >= 0.75 and . <= 1.25) then empty
    else "they are more than 25% apart\n" | halt_error(3) end'
