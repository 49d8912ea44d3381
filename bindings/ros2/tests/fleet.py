"""A hub, bridges and rclpy nodes. The robot has one DDS domain, and the console another."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import rclpy
from rclpy.action import ActionClient, ActionServer
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.parameter import Parameter
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.signals import SignalHandlerOptions

ROOT = Path(__file__).resolve().parents[3]
BUILT = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug"
FLOWHUB = os.environ.get("FLOWHUB_BINARY", str(BUILT / "flowhub"))
BRIDGE = os.environ.get("FLOWHUB_ROS2_BINARY", str(BUILT / "flowhub-ros2"))
ROBOT, CONSOLE = 1, 2
HUB_PORT = 6470
NEAR, FAR = "10.0.0.1", "10.0.0.2"
ON_FAR_HOST = ("ip", "netns", "exec", "far")
PATIENCE = 30.0


def latched(depth: int = 1) -> QoSProfile:
    return QoSProfile(depth=depth, durability=DurabilityPolicy.TRANSIENT_LOCAL)


def until(
    is_so: Callable[[], Any], step: Callable[[], Any] = lambda: None, patience: float = PATIENCE
) -> Any:
    """Takes a step every 50 ms until the condition holds, and gives its value."""
    deadline = time.monotonic() + patience
    while not (value := is_so()):
        assert time.monotonic() < deadline, "waited in vain"
        step()
        time.sleep(0.05)
    return value


def ip(*lines: str) -> None:
    for line in lines:
        subprocess.run(["ip", *line.split()], check=True)


class Program:
    """A child process, whose output goes to a file."""

    def __init__(self, arguments: list[str], log: Path, variables: dict[str, str]) -> None:
        self.log = log
        with log.open("w") as out:
            environment = os.environ | variables
            self.process = subprocess.Popen(arguments, stdout=out, stderr=out, env=environment)

    def output(self) -> str:
        return self.log.read_text()

    def send(self, number: int) -> None:
        self.process.send_signal(number)

    def stop(self, number: int = signal.SIGTERM) -> int:
        self.send(number)
        return self.process.wait(PATIENCE)

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rsplit(")", 1)[1].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


class RosNode(Node):
    """A node that is a DDS participant of its own, as if it had its own process."""

    def __init__(self, name: str, domain: int, describes_types: bool = True) -> None:
        context = rclpy.Context()
        rclpy.init(
            context=context, domain_id=domain, signal_handler_options=SignalHandlerOptions.NO
        )
        describes = Parameter("start_type_description_service", value=describes_types)
        super().__init__(name, context=context, parameter_overrides=[describes])
        self.is_closed = False
        self.turn, self.spinning = threading.Lock(), threading.Lock()
        self.spinner = SingleThreadedExecutor(context=context)
        self.spinner.add_node(self)
        self.thread = threading.Thread(target=self.spin, daemon=True)
        self.thread.start()

    def spin(self) -> None:
        while not self.is_closed:
            with self.spinning:
                self.spinner.spin_once(0.1)
            # Lets a waiting thread have the lock.
            with self.turn:
                pass

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """rclpy's actions join the executor before they are whole, which can end its thread."""
        with self.turn, self.spinning:
            yield

    def listen(self, kind: type, topic: str, qos: QoSProfile | int = 10) -> list[Any]:
        """A list that fills with the topic's messages."""
        heard: list[Any] = []
        self.create_subscription(kind, topic, lambda message: heard.append(message), qos)
        return heard

    def matched_publisher(self, kind: type, topic: str, qos: QoSProfile | int = 10) -> Any:
        publisher = self.create_publisher(kind, topic, qos)
        until(publisher.get_subscription_count)
        return publisher

    def call(self, kind: type, service: str, request: Any) -> Any:
        client = self.create_client(kind, service)
        until(client.service_is_ready)
        return result(client.call_async(request))

    def topics(self) -> set[str]:
        return {name for name, _ in self.get_topic_names_and_types()}

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.spinner.wake()
            self.thread.join()
            # The node would leave these on the network, where later tests would call them.
            for action in list(self.waitables):
                if isinstance(action, ActionClient | ActionServer):
                    action.destroy()
            self.destroy_node()
            self.context.destroy()


def result(future: Any) -> Any:
    until(future.done)
    return future.result()


class Fleet(contextlib.ExitStack):
    """It ends all that it has started."""

    def __init__(self, directory: Path) -> None:
        assert "FLOWHUB_ISOLATED" in os.environ, "run this through bindings/ros2/tests/isolated"
        super().__init__()
        self.directory = directory
        self.variables = {"FLOWHUB_STATE_DIR": str(directory / "state"), "FLOWHUB_WAIT": "30s"}
        self.programs: list[Program] = []

    def start(self, *arguments: str, **variables: str) -> Program:
        log = self.directory / f"{len(self.programs)}.log"
        program = Program(list(arguments), log, self.variables | variables)
        self.callback(program.stop, signal.SIGKILL)
        self.programs.append(program)
        return program

    def run(self, *arguments: str) -> str:
        environment = os.environ | self.variables
        command = [FLOWHUB, *arguments]
        return subprocess.check_output(command, env=environment, text=True, timeout=PATIENCE)

    def start_hub(self, host: str = "127.0.0.1") -> Program:
        address = f"{host}:{HUB_PORT}"
        self.hub = self.start(FLOWHUB, "serve", "--listen", address, "--http=off", "--shards=1")
        self.run("ping")
        return self.hub

    def add_far_host(self, round_trip_ms: float = 0, loss_percent: float = 0) -> None:
        """Another network namespace, behind a link."""
        if round_trip_ms or loss_percent:
            script = str(Path(__file__).with_name("link.py"))
            numbers = str(round_trip_ms / 2000), str(loss_percent / 100)
            link = self.start(sys.executable, script, "near", "far", *numbers)
            until(lambda: "ready" in link.output())
        else:
            ip("link add name near type veth peer name far")
        ip("netns add far", "link set far netns far", "-n far link set lo up")
        self.callback(ip, "link delete near", "netns delete far")
        for flag, device, host in [("", "near", NEAR), ("-n far", "far", FAR)]:
            ip(f"{flag} address add {host}/24 dev {device}")
            ip(f"{flag} link set {device} up multicast on txqueuelen 20000")

    def credential(self, name: str, role: str = "robot") -> str:
        path = self.directory / f"{name}.credential"
        if not path.exists():
            self.run("enroll", name, "--role", role, "--out", str(path))
        return str(path)

    def bridge(self, side: str, domain: int, config: str, *flags: str, **variables: str) -> Program:
        if config:
            path = self.directory / f"{len(self.programs)}.toml"
            path.write_text(config)
            flags += ("--config", str(path))
        return self.start(BRIDGE, side, *flags, ROS_DOMAIN_ID=str(domain), **variables)

    def robot(self, config: str = "", name: str = "amr-7", **variables: str) -> Program:
        flags = ("--credential", self.credential(name))
        return self.bridge("robot", ROBOT, config, *flags, **variables)

    def console(self, config: str = "", domain: int = CONSOLE) -> Program:
        return self.bridge("console", domain, config)

    def node(self, domain: int, name: str = "node", describes_types: bool = True) -> RosNode:
        node = RosNode(name, domain, describes_types)
        self.callback(node.close)
        return node

    def flow(self, name: str) -> dict[str, Any]:
        """As the hub lists it, or empty."""
        flows = json.loads(self.run("flows", "--json", "--window", "0s"))
        return next((flow for flow in flows if flow["name"] == name), {})
