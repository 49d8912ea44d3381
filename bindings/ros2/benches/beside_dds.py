"""Drives a robot that sends camera frames, over one link, by plain Fast DDS and by the bridges."""

import argparse
import bisect
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "tests"))

from fleet import BRIDGE, FAR, NEAR, ON_FAR_HOST, Fleet, until  # noqa: E402

SETTLING_SECONDS, DRAINING_SECONDS = 1.0, 1.0

# Fast DDS at its best on a lossy link: no IP fragments, and repairs without its 3 s wait.
TUNED = """<profiles xmlns="http://www.eprosima.com">
<transport_descriptors><transport_descriptor><transport_id>udp</transport_id><type>UDPv4</type>
  <maxMessageSize>1400</maxMessageSize><sendBufferSize>4194304</sendBufferSize>
  <receiveBufferSize>4194304</receiveBufferSize></transport_descriptor></transport_descriptors>
<participant profile_name="p" is_default_profile="true"><rtps>
  <userTransports><transport_id>udp</transport_id></userTransports>
  <useBuiltinTransports>false</useBuiltinTransports></rtps></participant>
<data_writer profile_name="w" is_default_profile="true">
  <historyMemoryPolicy>PREALLOCATED_WITH_REALLOC</historyMemoryPolicy>
  <times><heartbeatPeriod><sec>0</sec><nanosec>50000000</nanosec></heartbeatPeriod></times>
</data_writer></profiles>"""


@dataclass
class Setup:
    name: str
    command_qos: str
    camera_qos: str
    is_bridged: bool = False
    is_tuned: bool = False


SETUPS = [
    Setup("DDS, reliable", "reliable", "reliable"),
    Setup("DDS, tuned", "best-effort", "reliable", is_tuned=True),
    Setup("DDS, best-effort", "best-effort", "best-effort"),
    Setup("Bridges, reliable", "reliable", "reliable", is_bridged=True),
    Setup("Bridges, best-effort", "best-effort", "best-effort", is_bridged=True),
]


def events(log: Path, kind: str) -> list[tuple[float, float]]:
    """Each with the time at which its message was sent, and its own time."""
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    fields = [line.split() for line in lines]
    return [(float(sent), float(at)) for word, sent, at in fields if word == kind]


def milliseconds(seconds: list[float], share: float) -> str:
    return f"{sorted(seconds)[int(share * len(seconds))] * 1000:.2f}" if seconds else "-"


def measure(fleet: Fleet, setup: Setup, domain: int, seconds: float) -> list[str]:
    earlier = len(fleet.programs)
    logs = {side: fleet.directory / f"{side}-{domain}" for side in ("robot", "console")}
    (profile := fleet.directory / "tuned.xml").write_text(TUNED)
    for side, place, peer in [("robot", ON_FAR_HOST, NEAR), ("console", (), FAR)]:
        variables = {"ROS_DOMAIN_ID": str(domain), "ROS_STATIC_PEERS": peer}
        if setup.is_tuned:
            variables["FASTRTPS_DEFAULT_PROFILES_FILE"] = str(profile)
        if setup.is_bridged:
            variables |= {"ROS_STATIC_PEERS": "", "ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST"}
            flags = ["--credential", fleet.credential("amr")] if side == "robot" else []
            fleet.start(*place, BRIDGE, side, *flags, **variables)
        prefix = "/amr" if setup.is_bridged and side == "console" else ""
        arguments = [side, prefix, setup.command_qos, setup.camera_qos, str(logs[side])]
        fleet.start(*place, sys.executable, str(HERE / "node.py"), *arguments, **variables)

    until(lambda: events(logs["robot"], "received") and events(logs["robot"], "sent"))
    start = time.monotonic() + SETTLING_SECONDS
    time.sleep(SETTLING_SECONDS + seconds + DRAINING_SECONDS)
    for program in fleet.programs[earlier:]:
        program.stop()

    def during(side: str, kind: str) -> list[tuple[float, float]]:
        return [it for it in events(logs[side], kind) if start <= it[0] < start + seconds]

    commands = events(logs["robot"], "received")
    arrivals = [at for _, at in commands]
    ticks = [start + tick / 1000 for tick in range(int(seconds * 1000))]
    held = [tick - commands[bisect.bisect(arrivals, tick) - 1][0] for tick in ticks]
    ages = [at - sent for sent, at in during("robot", "received")]
    frames = [at - sent for sent, at in during("console", "received")]
    return [
        setup.name,
        milliseconds(ages, 0.5),
        milliseconds(ages, 0.99),
        milliseconds(held, 0.99),
        f"{len(frames)} of {len(during('robot', 'sent'))}",
        milliseconds(frames, 0.5),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rtt", type=float, default=60, help="the round trip, in ms")
    parser.add_argument("--loss", type=float, default=2, help="each way, in percent")
    parser.add_argument("--seconds", type=float, default=10, help="for each setup")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, Fleet(Path(directory)) as fleet:
        fleet.add_far_host(options.rtt, options.loss)
        fleet.start_hub(NEAR)
        print("| Times in ms | Command p50 | p99 | Held command p99 | Frames | Frame p50 |")
        print("|---|---|---|---|---|---|")
        for domain, setup in enumerate(SETUPS, 1):
            print("|", " | ".join(measure(fleet, setup, domain, options.seconds)), "|", flush=True)


if __name__ == "__main__":
    main()
