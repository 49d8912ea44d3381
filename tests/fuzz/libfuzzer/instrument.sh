#!/bin/sh
# Wraps rustc, so that coverage counts and steers by flowhub's own code and not its dependencies'.
case ${CARGO_PKG_NAME:-} in flowhub | flowhub-*) ;; *) exec "$@" ;; esac
exec "$@" -Cpasses=sancov-module \
    -Cllvm-args=-sanitizer-coverage-level=3 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
    -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares
