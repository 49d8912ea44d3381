#!/bin/sh
# Stands in for ethtool when linked as ROOT/usr/sbin/ethtool. A query such as -g is answered from
# ROOT/ethtool-g, and any other call is added to ROOT/ethtool.log.
root=$(dirname "$0")/../..
case $1 in
-g | -k) cat "$root/ethtool$1" ;;
*) echo "$*" >>"$root/ethtool.log" ;;
esac
