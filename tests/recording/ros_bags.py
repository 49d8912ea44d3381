"""Checks flowhub against `rosbags`, a separate implementation of ROS 2's bags.

Usage: ros_bags.py FLOWHUB
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from read_back import PATIENCE_SECONDS, private_hub, running
from rosbags.interfaces import QosDurability, QosReliability
from rosbags.rosbag2 import (
    CompressionFormat,
    CompressionMode,
    Reader,
    StoragePlugin,
    Writer,
)
from rosbags.typesys import Stores, get_typestore

TYPE = "std_msgs/msg/String"
TEXTS = ["one", "two", "three"]
TYPES = get_typestore(Stores.ROS2_JAZZY)


def write_bag(path: Path, storage: StoragePlugin, mode: CompressionMode) -> None:
    writer = Writer(path, version=9, storage_plugin=storage)
    writer.set_compression(mode, CompressionFormat.ZSTD)
    with writer:
        topic = writer.add_connection("/tf_static", TYPE, typestore=TYPES)
        for time, text in enumerate(TEXTS):
            message = TYPES.types[TYPE](text)
            writer.write(topic, time, TYPES.serialize_cdr(message, TYPE))


def check(flowhub: str, bag: Path, prefix: str) -> None:
    """Plays the bag as a robot's, and has `rosbags` read what a late recorder gets."""
    replay = [flowhub, "replay", bag, "--prefix", prefix]
    subprocess.run(replay, check=True, timeout=PATIENCE_SECONDS)
    out = bag.with_suffix(".mcap")
    record = [flowhub, "record", f"{prefix}/**", "--ros2", "--count=3", "--out", out]
    with running(record, "recording /") as recorder:
        assert recorder.wait(PATIENCE_SECONDS) == 0
    with Reader(out) as reader:
        (topic,) = reader.connections
        (qos,) = topic.ext.offered_qos_profiles
        assert topic.topic == f"{prefix.replace('-', '_')}/tf_static", topic.topic
        assert "string data" in topic.msgdef.data
        assert qos.durability == QosDurability.TRANSIENT_LOCAL and qos.depth == 3
        assert qos.reliability == QosReliability.RELIABLE
        payloads = [payload for _, _, payload in reader.messages()]
    texts = [TYPES.deserialize_cdr(it, topic.msgtype).data for it in payloads]
    assert texts == TEXTS, texts


def main(flowhub: str) -> None:
    with tempfile.TemporaryDirectory() as scratch, private_hub(flowhub, scratch):
        for storage in StoragePlugin:
            for mode in ["NONE", "FILE", "MESSAGE"]:
                bag = Path(scratch, f"{storage.name}-{mode}")
                write_bag(bag, storage, CompressionMode[mode])
                check(flowhub, bag, f"/{bag.name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
