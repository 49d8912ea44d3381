#!/usr/bin/env bash
# Lengthens an interface's receive ring, turns GRO on and, given CPUs, moves its interrupts there.
# Prints the commands that undo each change. Resizing a ring can drop the link for a few seconds.
set -euo pipefail

root=${FLOWHUB_TEST_ROOT:-}
PATH=$root/usr/sbin:$PATH:/sbin
wanted_ring=4096

fail() {
    echo "$*" >&2
    exit 1
}

[[ $# == [12] && $1 != -* ]] || fail "usage: nic.sh INTERFACE [CPUS] > undo.sh"
interface=$1
device=$root/sys/class/net/$interface/device
[[ -e $root/sys/class/net/$interface ]] || fail "there is no interface $interface; 'ip link' lists them"
command -v ethtool >/dev/null || fail "ethtool is not installed"

cpus=()
irqs=()
if [[ $# == 2 ]]; then
    [[ $2 =~ ^[0-9]+(-[0-9]+)?(,[0-9]+(-[0-9]+)?)*$ ]] || fail "give CPUs as a list such as 0-1,4"
    for range in ${2//,/ }; do
        for cpu in $(seq "${range%-*}" "${range#*-}"); do
            [[ -e $root/sys/devices/system/cpu/cpu$cpu ]] || fail "there is no CPU $cpu"
            cpus+=("$cpu")
        done
    done
    ((${#cpus[@]})) || fail "$2 holds no CPU"
    # A virtio device's interrupts belong to the PCI device above it.
    for directory in "$device/msi_irqs" "$device/../msi_irqs"; do
        if [[ -d $directory ]]; then
            mapfile -t irqs < <(ls -v "$directory")
            break
        fi
    done
    ((${#irqs[@]})) || fail "$interface has no interrupts of its own; leave out the CPUs"
fi

# One setting that a driver refuses should not keep the others from being made.
status=0
refused() {
    echo "could not $*" >&2
    status=1
}

mapfile -t ring < <(ethtool -g "$interface" 2>/dev/null | awk '$1 == "RX:" && $2 ~ /^[0-9]+$/ { print $2 }')
if ((${#ring[@]} == 2)); then
    size=$((ring[0] < wanted_ring ? ring[0] : wanted_ring))
    if ((ring[1] < size)); then
        if ethtool -G "$interface" rx "$size" >&2; then
            printf 'ethtool -G %q rx %d\n' "$interface" "${ring[1]}"
        else
            refused "resize the ring"
        fi
    fi
fi

if [[ $(ethtool -k "$interface" | awk '$1 == "generic-receive-offload:" { print $2 $3 }') == off ]]; then
    if ethtool -K "$interface" gro on >&2; then
        printf 'ethtool -K %q gro off\n' "$interface"
    else
        refused "turn GRO on"
    fi
fi

turn=0
for irq in "${irqs[@]}"; do
    affinity=$root/proc/irq/$irq/smp_affinity_list
    [[ -e $affinity ]] || continue
    before=$(<"$affinity")
    if echo "${cpus[turn++ % ${#cpus[@]}]}" >"$affinity"; then
        printf 'echo %q > %q\n' "$before" "$affinity"
    else
        refused "move interrupt $irq"
    fi
done
exit "$status"
