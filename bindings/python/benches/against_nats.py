"""Compares flowhub's Python client with nats-py, from publish to receive, in one run.

Each contender has a publisher process and a subscriber process, with its server between them on
loopback. Needs `pip install nats-py uvloop`, and `flowhub` and `nats-server` on the PATH.
"""

import argparse
import asyncio
import functools
import itertools
import json
import multiprocessing
import os
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import nats
import nats.aio.msg
import uvloop

import flowhub

STAMP = struct.Struct("d")
FLOW = "/bench/data"
PATIENCE = 60
BATCH = 1024
NATS_BUFFER_BYTES = 256 << 10


@dataclass(frozen=True)
class Trial:
    credential: Path
    nats_url: str
    messages: int
    payload_bytes: int
    # Seconds between messages. With none they go as fast as they can.
    interval: float | None

    def payloads(self) -> Iterator[bytes]:
        """Each begins with the time of its publish call. A flood repeats the first."""
        padding = bytes(self.payload_bytes - STAMP.size)
        if self.interval:
            return (STAMP.pack(time.monotonic()) + padding for _ in range(self.messages))
        return itertools.repeat(STAMP.pack(time.monotonic()) + padding, self.messages)


class Tally:
    """Reports how long each message took: all of a paced trial, and the last of a flood."""

    def __init__(self, trial: Trial, report: Connection) -> None:
        self.left, self.is_paced, self.report = trial.messages, bool(trial.interval), report
        self.delays: list[float] = []

    def add(self, payload: bytes) -> None:
        self.left -= 1
        if self.is_paced or not self.left:
            self.delays.append(time.monotonic() - STAMP.unpack_from(payload)[0])
        if not self.left:
            self.report.send(self.delays)


def blocking_publish(trial: Trial) -> None:
    with flowhub.connect(trial.credential) as client:
        publisher = client.publisher(FLOW, flowhub.Qos.reliable())
        publisher.wait_subscribed(PATIENCE)
        for payload in trial.payloads():
            publisher.publish(payload)
            if trial.interval:
                time.sleep(trial.interval)


def blocking_subscribe(trial: Trial, tally: Tally) -> None:
    with flowhub.connect(trial.credential) as client:
        subscriber = client.subscribe(FLOW)
        tally.report.send("ready")
        for message in subscriber:
            tally.add(message.payload)
            if not tally.left:
                break


def batched_publish(trial: Trial) -> None:
    with flowhub.connect(trial.credential) as client:
        publisher = client.publisher(FLOW, flowhub.Qos.reliable())
        publisher.wait_subscribed(PATIENCE)
        payloads, most = trial.payloads(), 1 if trial.interval else BATCH
        while batch := list(itertools.islice(payloads, most)):
            publisher.publish_many(batch)
            if trial.interval:
                time.sleep(trial.interval)


def batched_subscribe(trial: Trial, tally: Tally) -> None:
    with flowhub.connect(trial.credential) as client:
        subscriber = client.subscribe(FLOW)
        tally.report.send("ready")
        while tally.left:
            for message in subscriber.recv_many(BATCH):
                tally.add(message.payload)


async def asyncio_publish(trial: Trial) -> None:
    async with flowhub.aio.connect(trial.credential) as client:
        publisher = await client.publisher(FLOW, flowhub.Qos.reliable())
        await publisher.wait_subscribed(PATIENCE)
        await publish_all(trial, publisher.publish)


async def asyncio_subscribe(trial: Trial, tally: Tally) -> None:
    async with flowhub.aio.connect(trial.credential) as client:
        subscriber = await client.subscribe(FLOW)
        tally.report.send("ready")
        async for message in subscriber:
            tally.add(message.payload)
            if not tally.left:
                break


async def nats_publish(trial: Trial) -> None:
    # A buffer smaller than the default 2 MiB lets the subscriber work while the publisher does.
    client = await nats.connect(trial.nats_url, pending_size=NATS_BUFFER_BYTES)
    await publish_all(trial, functools.partial(client.publish, "bench"))
    await client.flush(PATIENCE)
    await client.close()


async def nats_subscribe(trial: Trial, tally: Tally) -> None:
    client, done = await nats.connect(trial.nats_url), asyncio.Event()

    # A callback is its fastest way to receive, and without these limits it would drop messages.
    async def receive(message: nats.aio.msg.Msg) -> None:
        tally.add(message.data)
        if not tally.left:
            done.set()

    await client.subscribe("bench", cb=receive, pending_msgs_limit=0, pending_bytes_limit=0)
    await client.flush()
    tally.report.send("ready")
    await done.wait()
    await client.close()


async def publish_all(trial: Trial, publish: Callable[[bytes], Awaitable[None]]) -> None:
    for payload in trial.payloads():
        await publish(payload)
        if trial.interval:
            await asyncio.sleep(trial.interval)


@dataclass(frozen=True)
class Contender:
    name: str
    publish: Callable[[Trial], Any]
    subscribe: Callable[[Trial, Tally], Any]
    run: Callable[[Any], object] = lambda _: None

    def measure(self, trial: Trial) -> list[float]:
        processes = multiprocessing.get_context("fork")
        results, report = processes.Pipe(duplex=False)
        subscriber = processes.Process(
            target=lambda: self.run(self.subscribe(trial, Tally(trial, report))), daemon=True
        )
        publisher = processes.Process(target=lambda: self.run(self.publish(trial)), daemon=True)
        for process in (subscriber, publisher):
            process.start()
            if not results.poll(PATIENCE):
                sys.exit(f"{self.name} did not deliver every message")
            answer: list[float] = results.recv()
        subscriber.join()
        publisher.join()
        return answer


CONTENDERS = [
    Contender("flowhub, blocking", blocking_publish, blocking_subscribe),
    Contender("flowhub, many at once", batched_publish, batched_subscribe),
    Contender("flowhub, asyncio", asyncio_publish, asyncio_subscribe, asyncio.run),
    Contender("flowhub, uvloop", asyncio_publish, asyncio_subscribe, uvloop.run),
    Contender("nats-py, asyncio", nats_publish, nats_subscribe, asyncio.run),
    Contender("nats-py, uvloop", nats_publish, nats_subscribe, uvloop.run),
]


@contextmanager
def servers(binary: str) -> Iterator[tuple[Path, str]]:
    """Gives flowhub's credential and the address of nats-server."""
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        state = Path(directory, "state")
        environment = {
            "PATH": os.environ["PATH"],
            "FLOWHUB_STATE_DIR": str(state),
            "FLOWHUB_HTTP": "off",
        }
        for command in (
            ["nats-server", "--addr", "127.0.0.1", "--port", "-1", "--ports_file_dir", directory],
            [binary, "serve", "--listen", "127.0.0.1:0"],
        ):
            server = subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL)
            stack.enter_context(server)
            stack.callback(server.terminate)
        subprocess.run([binary, "ping"], env=environment, check=True, stdout=subprocess.DEVNULL)
        for _ in range(100):
            for ports in Path(directory).glob("*.ports"):
                if text := ports.read_text():
                    yield state / "operator.toml", json.loads(text)["nats"][0]
                    return
            time.sleep(0.1)
        sys.exit("nats-server did not start")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flowhub", default="flowhub", help="the hub's program")
    parser.add_argument("--messages", type=int, default=200_000, help="in each flood")
    parser.add_argument("--paced", type=int, default=500, help="messages sent 1 ms apart")
    parser.add_argument("--payload", type=int, default=64, help="bytes, at least 8")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    rates: dict[Contender, list[float]] = {contender: [] for contender in CONTENDERS}
    delays: dict[Contender, list[float]] = {contender: [] for contender in CONTENDERS}
    with servers(options.flowhub) as (credential, nats_url):
        flood = Trial(credential, nats_url, options.messages, options.payload, None)
        paced = Trial(credential, nats_url, options.paced, options.payload, 0.001)
        for contender in CONTENDERS * options.rounds:
            rates[contender].append(flood.messages / contender.measure(flood)[0])
            delays[contender] += contender.measure(paced)

    peers = [contender for contender in CONTENDERS if contender.publish is nats_publish]
    best_peer = max(statistics.median(rates[peer]) for peer in peers)
    print("| Client | Messages a second (range) | Against nats-py | p50, µs | p99, µs |")
    print("|---|--:|--:|--:|--:|")
    for contender, samples in rates.items():
        rate = statistics.median(samples)
        centiles = statistics.quantiles(delays[contender], n=100)
        print(
            f"| {contender.name} | {rate:,.0f} ({min(samples):,.0f} to {max(samples):,.0f}) "
            f"| {rate / best_peer:.2f} | {centiles[49] * 1e6:.0f} | {centiles[98] * 1e6:.0f} |"
        )


if __name__ == "__main__":
    main()
