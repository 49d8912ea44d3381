#!/usr/bin/env bash
# Makes a slow link's queue form on this host, where commands (DSCP 46) can pass everything else.
# Prints the command that undoes it.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

if [[ $# != 2 || ! $2 =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: prioritize.sh INTERFACE MBIT > undo.sh, with MBIT a little under the link's rate" >&2
    exit 1
fi
interface=$1
kbit=$(($2 * 1000))

# `add` fails on a queue that someone has configured, which the undo could not bring back.
tc qdisc add dev "$interface" root handle 1: htb default 20
trap 'tc qdisc del dev "$interface" root' ERR
tc class add dev "$interface" parent 1: classid 1:1 htb rate "${kbit}kbit" quantum 1514
tc class add dev "$interface" parent 1:1 classid 1:10 htb rate "$((kbit / 2))kbit" ceil "${kbit}kbit" prio 0 quantum 1514
tc class add dev "$interface" parent 1:1 classid 1:20 htb rate "$((kbit / 2))kbit" ceil "${kbit}kbit" prio 1 quantum 1514
tc filter add dev "$interface" parent 1: protocol ip prio 1 u32 match ip dsfield 0xb8 0xfc flowid 1:10
tc filter add dev "$interface" parent 1: protocol ipv6 prio 2 u32 match ip6 priority 0xb8 0xfc flowid 1:10
printf 'tc qdisc del dev %q root\n' "$interface"
