"""Checks replay and record against Python's `mcap` package, a separate implementation.

Usage: read_back.py FLOWHUB SAMPLES [DIRECTORY]

It uses files that it writes into the directory SAMPLES, and each .mcap file in DIRECTORY.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mcap.reader import make_reader
from mcap.writer import CompressionType, IndexType, Writer

PATIENCE_SECONDS = 60
LAYOUTS = {
    "zstd": {"compression": CompressionType.ZSTD, "chunk_size": 20_000},
    "lz4": {"compression": CompressionType.LZ4, "chunk_size": 20_000},
    "plain": {"compression": CompressionType.NONE},
    "bare": {
        "use_chunking": False,
        "use_statistics": False,
        "use_summary_offsets": False,
        "repeat_channels": False,
        "repeat_schemas": False,
        "index_types": IndexType.NONE,
    },
}


def generate(path, options):
    chance = random.Random(path.name)
    with path.open("wb") as stream:
        writer = Writer(stream, **options)
        writer.start()
        text = writer.register_schema("std_msgs/msg/String", "ros2msg", b"string data")
        proto = writer.register_schema("Pose", "protobuf", chance.randbytes(5000))
        empty = writer.register_schema("Unknown", "", b"")
        latched = {"offered_qos_profiles": "- durability: transient_local"}
        channels = [
            writer.register_channel("/chatter", "cdr", text),
            writer.register_channel("/chatter", "protobuf", proto),
            writer.register_channel("NO_SLASH", "cdr", empty),
            writer.register_channel("/größe/_event", "json", 0),
            writer.register_channel("/map", "cdr", text, latched),
        ]
        writer.register_channel("/silent", "cdr", text)
        writer.add_attachment(0, 0, "notes.txt", "text/plain", b"not a message")
        for index in range(400):
            size = 3_000_000 if index == 200 else chance.choice([0, 50, 2000])
            log_time = (index + chance.randrange(100)) * 100_000
            payload = chance.randbytes(size)
            writer.add_message(chance.choice(channels), log_time, payload, log_time)
        writer.finish()


def contents(path, prefix=""):
    """Each topic's messages in log time order, with their encodings and schemas."""
    topics = defaultdict(list)
    with path.open("rb") as stream:
        reader = make_reader(stream, validate_crcs=True)
        for schema, channel, message in reader.iter_messages():
            assert channel.topic.startswith(prefix), channel.topic
            described = schema and (schema.name, schema.encoding, schema.data)
            topic = channel.topic.removeprefix(prefix).lstrip("/")
            topics[topic].append((channel.message_encoding, described, message.data))
    return topics


@contextmanager
def running(command, ready):
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any(ready in line for line in process.stderr), f"{command} failed"
            yield process
        finally:
            process.kill()


@contextmanager
def private_hub(flowhub: str, scratch: str) -> Iterator[None]:
    for name in [name for name in os.environ if name.startswith("FLOWHUB_")]:
        del os.environ[name]
    os.environ.update(FLOWHUB_STATE_DIR=f"{scratch}/state", FLOWHUB_HTTP="off")
    with running([flowhub, "serve", "--listen", "127.0.0.1:0"], "listening on"):
        yield


def check(flowhub, path, out, ending):
    original = contents(path)
    assert original, f"{path} has no messages"
    record = [flowhub, "record", "/replay/**", "--out", out, "--force"]
    with running(record, "recording /") as recorder:
        replay = [flowhub, "replay", path]
        subprocess.run(replay, check=True, timeout=PATIENCE_SECONDS * 10)
        wait_until_stored(out, sum(map(len, original.values())))
        recorder.send_signal(ending)
        expected = 0 if ending == signal.SIGINT else -ending
        assert recorder.wait(PATIENCE_SECONDS) == expected
    assert contents(out, "/replay") == original, f"{path} came back changed"
    print(f"{path.name}: {len(original)} topics are the same after {ending.name}")


def wait_until_stored(out, count):
    give_up, problem = time.monotonic() + PATIENCE_SECONDS, None
    while time.monotonic() < give_up:
        try:
            if sum(map(len, contents(out).values())) >= count:
                return
        except Exception as error:  # noqa: BLE001 - a file in mid-write can fail in any way
            problem = error
        time.sleep(0.1)
    raise AssertionError(f"{out} never had {count} messages") from problem


def main(flowhub, samples, directory=None):
    given = sorted(Path(directory).glob("*.mcap")) if directory else []
    assert given or not directory, f"no .mcap file in {directory}"
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out.mcap")
        Path(samples).mkdir(parents=True, exist_ok=True)
        made = [Path(samples, f"{name}.mcap") for name in LAYOUTS]
        for path in made:
            generate(path, LAYOUTS[path.stem])
        with private_hub(flowhub, scratch):
            for path in made + given:
                check(flowhub, path, out, signal.SIGINT)
            check(flowhub, made[0], out, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
