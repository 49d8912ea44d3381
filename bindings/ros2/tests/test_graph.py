"""Discovery, restarts, loops and the configuration file."""

import signal
import subprocess
import sys
import time

import pytest
from geometry_msgs.msg import Twist
from std_msgs.msg import String
from std_srvs.srv import Trigger

from fleet import BRIDGE, CONSOLE, ROBOT, Fleet, RosNode, latched, until

# Forty participants are more than Fast DDS looks for on one host.
CROWD = """
import signal, rclpy
from std_msgs.msg import String
nodes = []
for process in range(40):
    context = rclpy.Context()
    rclpy.init(context=context, domain_id=1)
    for number in range(process, 100, 40):
        nodes.append(rclpy.create_node(f"n{number}", context=context))
        nodes[-1].create_publisher(String, f"/t{number}", 10)
print("ready", flush=True)
signal.pause()
"""


def start_talker(fleet: Fleet, text: str) -> RosNode:
    node = fleet.node(ROBOT)
    publisher = node.create_publisher(String, "/chatter", 10)
    node.create_timer(0.05, lambda: publisher.publish(String(data=text)))
    node.create_publisher(String, "/name", latched()).publish(String(data=text))
    node.create_service(Trigger, "/ask", lambda *_: Trigger.Response(message=text))
    return node


def test_routes_survive_restarts(fleet: Fleet, console: RosNode) -> None:
    heard = console.listen(String, "/amr_7/chatter")
    client = console.create_client(Trigger, "/amr_7/ask")
    orders = console.create_publisher(String, "/amr_7/orders", 10)
    ordered = fleet.node(ROBOT, "listener").listen(String, "/orders")

    def check(text: str) -> None:
        heard.clear()
        until(lambda: heard and heard[-1].data == text)
        ordered.clear()
        until(lambda: ordered, lambda: orders.publish(String()))
        calls: list = []
        until(
            lambda: any(call.done() and call.result().message == text for call in calls),
            lambda: calls.append(client.call_async(Trigger.Request())),
        )
        late = fleet.node(CONSOLE, "late")
        names = late.listen(String, "/amr_7/name", latched())
        until(lambda: names and names[-1].data == text)
        late.close()

    fleet.credential("amr-7")
    fleet.hub.stop()
    robot_bridge, console_bridge = fleet.robot(), fleet.console()
    talker = start_talker(fleet, "first")
    fleet.start_hub()
    check("first")

    talker.close()
    start_talker(fleet, "second")
    check("second")
    robot_bridge.stop(signal.SIGKILL)
    fleet.robot()
    check("second")
    console_bridge.stop(signal.SIGKILL)
    fleet.console()
    check("second")
    fleet.hub.stop(signal.SIGKILL)
    fleet.start_hub()
    check("second")


def test_latched_topics_outlast_a_blackout(fleet: Fleet, robot: RosNode, console: RosNode) -> None:
    bridge, shower = fleet.robot(), fleet.console()
    publishers = [robot.create_publisher(String, "/tf_static", latched()) for _ in range(3)]
    for publisher, text in zip(publishers, "abc", strict=True):
        publisher.publish(String(data=text))
    mode = console.create_publisher(String, "/amr_7/mode", latched())
    mode.publish(String(data="before"))
    modes = robot.listen(String, "/mode", latched())
    heard = console.listen(String, "/amr_7/tf_static", latched(100))
    until(lambda: len(heard) == 3 and modes)

    bridge.send(signal.SIGSTOP)
    until(lambda: "amr-7 has gone" in shower.output())
    publishers[0].publish(String(data="d"))
    mode.publish(String(data="after"))
    bridge.send(signal.SIGCONT)
    until(lambda: modes[-1].data == "after")
    late = fleet.node(CONSOLE, "late").listen(String, "/amr_7/tf_static", latched(100))
    until(lambda: set("bcd") <= {message.data for message in late})


def test_a_scoped_console_has_its_own_robots_in_any_domain(fleet: Fleet) -> None:
    path = str(fleet.directory / "acme.credential")
    fleet.run("enroll", "acme", "--role", "operator", "--robots", "a-*", "--out", path)
    bridge = fleet.bridge("console", 232, "", "--credential", path)
    console = fleet.node(232)
    for name, domain in [("b-1", 0), ("a-1", 42), ("a-2", 101)]:
        fleet.bridge("robot", domain, "", "--credential", fleet.credential(name))
        reply = Trigger.Response(message=name)
        fleet.node(domain).create_service(Trigger, "/ask", lambda *_, reply=reply: reply)
        until(lambda name=name: fleet.flow(f"/{name}/_flowhub/offer"))  # type: ignore[misc]
    replies = [console.call(Trigger, f"/{it}/ask", Trigger.Request()) for it in ("a_1", "a_2")]
    assert [reply.message for reply in replies] == ["a-1", "a-2"]
    assert "b-1" not in bridge.output()


def test_a_robot_that_has_gone_is_not_shown(fleet: Fleet, console: RosNode) -> None:
    start_talker(fleet, "here")
    bridge, first = fleet.robot(), fleet.console()
    client = console.create_client(Trigger, "/amr_7/ask")
    until(client.service_is_ready)
    assert bridge.stop() == 0
    until(lambda: not client.service_is_ready())
    assert "amr-7 has gone" in first.output()

    second = fleet.console(domain=3)
    fleet.robot(name="amr-8")
    until(lambda: "showing amr-8 as /amr_8" in second.output())
    assert "amr-7" not in second.output()


def test_bridges_on_one_network_make_no_loop(fleet: Fleet, robot: RosNode) -> None:
    fleet.robot(), fleet.robot(name="amr-8"), fleet.console(domain=ROBOT)
    topics = ["/chatter", "/amr_7/chatter", "/amr_8/chatter"]
    heard = [robot.listen(String, topic, 100) for topic in topics]
    publisher = robot.create_publisher(String, "/chatter", 10)
    until(lambda: all(heard), lambda: publisher.publish(String()))
    publisher.publish(String(data="out"))
    inbound = robot.matched_publisher(String, "/amr_7/chatter")
    until(lambda: robot.count_publishers("/chatter") == 2)
    inbound.publish(String(data="in"))
    until(lambda: heard[0][-1].data == "in")
    until(lambda: not [topic for topic in robot.topics() if topic.count("/amr_") > 1])
    counted = [sorted(it.data for it in messages if it.data) for messages in heard]
    assert counted == [["in", "out"], ["in", "out"], ["out"]]


def test_a_hundred_nodes_are_found_whole_and_cost_little(fleet: Fleet, console: RosNode) -> None:
    crowd = fleet.start(sys.executable, "-c", CROWD, ROS_AUTOMATIC_DISCOVERY_RANGE="LOCALHOST")
    until(lambda: "ready" in crowd.output(), patience=120)
    bridges = [fleet.robot(ROS_AUTOMATIC_DISCOVERY_RANGE="LOCALHOST"), fleet.console()]
    until(lambda: {f"/amr_7/t{number}" for number in range(100)} <= console.topics(), patience=120)

    def is_idle() -> bool:
        before = sum(bridge.cpu_seconds() for bridge in bridges)
        time.sleep(5)
        spent = sum(bridge.cpu_seconds() for bridge in bridges) - before
        print(f"the bridges took {spent / 5:.1%} of a core")
        return spent < 0.25

    until(is_idle)


def test_a_file_denies_thins_and_prioritises(
    fleet: Fleet, robot: RosNode, console: RosNode
) -> None:
    fleet.console('deny = "/amr_7/dull"')
    fleet.robot("""
        deny = ["/secret/**"]
        inbound = ["/open"]
        [[rule]]
        names = "/fast"
        max_rate_hz = 2
        priority = "low"
    """)
    for topic in ("/secret/key", "/dull"):
        robot.create_publisher(String, topic, 10)
    robot.listen(Twist, "/cmd_vel"), robot.listen(String, "/open")
    robot.create_service(Trigger, "/ask", lambda _, response: response)
    publisher = robot.create_publisher(String, "/fast", 10)
    robot.create_timer(0.01, lambda: publisher.publish(String()))
    started, heard = time.monotonic(), console.listen(String, "/amr_7/fast")
    until(lambda: len(heard) >= 4 and "/amr_7/open" in console.topics())
    assert len(heard) <= 1 + 2 * (time.monotonic() - started)
    granted = fleet.flow("/amr-7/fast")["grant"]
    assert (granted["class"], granted["priority"]) == ("telemetry", "low")
    assert not {"/amr_7/secret/key", "/amr_7/dull", "/amr_7/cmd_vel"} & console.topics()
    assert "/amr_7/ask" not in dict(console.get_service_names_and_types())
    assert fleet.flow("/amr-7/dull")
    assert not fleet.flow("/amr-7/secret/key")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--config", "/no/such.toml"], "/no/such.toml"), (["--credential", "/no/key"], "/no/key")],
)
def test_a_bad_start_names_its_cause(flags: list[str], cause: str) -> None:
    ended = subprocess.run(
        [BRIDGE, "robot", *flags], check=False, capture_output=True, text=True, timeout=30
    )
    assert (ended.returncode, cause in ended.stderr) == (1, True)


def test_under_nohup_it_outlives_its_terminal(fleet: Fleet) -> None:
    bridge = fleet.start("nohup", BRIDGE, "console")
    until(lambda: "connected" in bridge.output())
    bridge.send(signal.SIGHUP)
    fleet.robot()
    until(lambda: "showing amr-7" in bridge.output())
    assert bridge.stop() == 0


def test_a_revoked_bridge_ends(fleet: Fleet) -> None:
    bridge = fleet.robot()
    until(lambda: "connected" in bridge.output())
    fleet.run("revoke", "amr-7")
    assert bridge.process.wait(30) == 1
    assert "revoked" in bridge.output()
