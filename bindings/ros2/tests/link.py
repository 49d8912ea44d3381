"""Carries packets between two new TUN devices, with delay and loss: link.py A B SECONDS LOSS"""

import contextlib
import fcntl
import os
import random
import select
import struct
import sys
import time
from collections import deque

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000


def open_tun(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
    return device


def main() -> None:
    first, second = map(open_tun, sys.argv[1:3])
    delay, loss = map(float, sys.argv[3:5])
    chance = random.Random(1)
    in_flight: deque[tuple[float, int, bytes]] = deque()
    print("ready", flush=True)
    while True:
        wait = max(0, in_flight[0][0] - time.monotonic()) if in_flight else None
        for device in select.select([first, second], [], [], wait)[0]:
            packet = os.read(device, 2048)
            if chance.random() >= loss:
                in_flight.append((time.monotonic() + delay, first + second - device, packet))
        while in_flight and in_flight[0][0] <= time.monotonic():
            _, device, packet = in_flight.popleft()
            # It fails until the device is up.
            with contextlib.suppress(OSError):
                os.write(device, packet)


if __name__ == "__main__":
    main()
