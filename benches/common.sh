# What the benchmark scripts share: where the programs are, a scratch directory, and cleaning up.
# shellcheck shell=bash disable=SC2034
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

bin=${CARGO_TARGET_DIR:-target}/release
hub_cpu=${HUB_CPU:-0} load_cpu=${LOAD_CPU:-1}
work=$(mktemp -d)
export FLOWHUB_STATE_DIR=$work/state

stop_jobs() {
    local running
    mapfile -t running < <(jobs -pr)
    ((${#running[@]} == 0)) || kill "${running[@]}"
    wait
}
trap 'stop_jobs; rm -rf "$work"' EXIT
