#!/usr/bin/env bash
# Runs `fleet` in turn against a hub with HTTP off and one that is being watched, and prints the
# medians and their ratio. Needs a release build, two CPUs, jq, and curl 7.84 or later.
#
#   benches/scraped.sh [ROUNDS [DURATION [SCRAPES_A_SECOND]]]
#
# PAGE=1 also asks for all that an open status page does. FLOWHUB_ROBOT_METRICS reaches the hub.
# shellcheck source=benches/common.sh
source "$(dirname "$0")/common.sh"

rounds=${1:-5} duration=${2:-5s} scrapes=${3:-1}

# Asks for a URL so many times a second, and notes each status.
keep_asking() {
    taskset -c "$load_cpu" curl --silent --globoff --rate "$2/s" --write-out '%{stderr}%{http_code}\n' \
        --config <(yes "url = $1" | head -n 5000) >/dev/null 2>>"$work/statuses" &
}

# One run, on a new hub with the given --http.
measure() {
    rm -rf "$FLOWHUB_STATE_DIR" "$work/load.toml"
    taskset -c "$hub_cpu" "$bin/flowhub" serve --listen 127.0.0.1:0 --http "$1" --shards 1 \
        --log-level error &
    local address page
    address=$("$bin/flowhub" ping | cut -d' ' -f1)
    page=$("$bin/flowhub" stats --json | jq -r '.status_page // empty')
    [[ -z $page ]] || keep_asking "${page}metrics" "$scrapes"
    if [[ -n $page && -n ${PAGE:-} ]]; then
        for path in overview robots flows; do keep_asking "${page}api/$path" 1; done
    fi
    "$bin/flowhub" enroll 'load-*' --role operator --out "$work/load.toml" >/dev/null 2>&1
    taskset -c "$load_cpu" "$bin/flowhub-loadgen" run fleet --hub "$address" \
        --credential "$work/load.toml" --duration "$duration" --json >>"$work/$2" 2>"$work/log" ||
        cat "$work/log" >&2
    # The load must have gone through the hub that was watched.
    "$bin/flowhub" stats --json | jq -e '.received > 0' >/dev/null
    stop_jobs
}

for ((round = 0; round < rounds; round++)); do
    ((round % 2)) || measure off quiet
    measure 127.0.0.1:0 watched
    ((round % 2 == 0)) || measure off quiet
done

echo "$(grep -c '^200$' "$work/statuses") requests were answered"
jq -rn --slurpfile quiet "$work/quiet" --slurpfile watched "$work/watched" '
    def median(figure): map(figure) | sort | (.[(length - 1) / 2 | floor] + .[length / 2 | floor]) / 2;
    def row(name; figure): [$quiet, $watched | median(figure)]
        | "\(name): \(.[0] | round) off, \(.[1] | round) watched, ratio \(.[1] / .[0] * 1000 | round / 1000)";
    "valid runs: \([$quiet[], $watched[] | select(.valid)] | length) of \($quiet + $watched | length)",
    "lost: \($quiet | map(.lost) | add) off, \($watched | map(.lost) | add) watched",
    row("delivered a second"; .delivered_per_second),
    row("hub CPU ns a delivery"; .hub_cpu_ns_per_delivery),
    row("p50 µs"; .latency_us.p50),
    row("p99 µs"; .latency_us.p99)'
