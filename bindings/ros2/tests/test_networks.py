"""Nodes on the robot's own host, and on another of its network."""

import sys

import pytest
from geometry_msgs.msg import Twist, Vector3
from std_msgs.msg import String

from fleet import FAR, ON_FAR_HOST, Fleet, RosNode, ip, until
from test_cyclone import LOCALHOST

# Each sends back what it hears on /in.
FAST_DDS = """
import rclpy
from std_msgs.msg import String
rclpy.init(domain_id=1)
node = rclpy.create_node("echo")
publisher = node.create_publisher(String, "/out", 10)
node.create_subscription(String, "/in", publisher.publish, 10)
rclpy.spin(node)
"""
CYCLONE = """
from cyclonedds.domain import DomainParticipant
from cyclonedds.pub import DataWriter
from cyclonedds.sub import DataReader
from cyclonedds.topic import Topic
from test_cyclone import RELIABLE, Text
participant = DomainParticipant(1)
writer = DataWriter(participant, Topic(participant, "rt/out", Text), RELIABLE)
for sample in DataReader(participant, Topic(participant, "rt/in", Text), RELIABLE).take_iter():
    writer.write(sample)
"""
WHEELS = """
from geometry_msgs.msg import Twist
node.create_subscription(Twist, "/cmd_vel", lambda it: print(it.linear.x, flush=True), 10)
rclpy.spin(node)
"""
ONLY_LOCALHOST = {"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST", "CYCLONEDDS_URI": LOCALHOST}


def check_echo(console: RosNode) -> None:
    heard = console.listen(String, "/amr_7/out")
    publisher = console.create_publisher(String, "/amr_7/in", 10)
    until(lambda: heard, lambda: publisher.publish(String()))
    large = String(data="0123456789" * 100_000)
    publisher.publish(large)
    until(lambda: heard[-1] == large)


@pytest.mark.parametrize("where", ["LOCALHOST", "here", "there", "behind loss"])
@pytest.mark.parametrize("script", [FAST_DDS, CYCLONE], ids=["Fast DDS", "Cyclone"])
def test_nodes_in_range_are_found(fleet: Fleet, console: RosNode, where: str, script: str) -> None:
    fleet.add_far_host(loss_percent=1 if where == "behind loss" else 0)
    place = () if where in ("LOCALHOST", "here") else ON_FAR_HOST
    variables = ONLY_LOCALHOST if where == "LOCALHOST" else {}
    fleet.start(*place, sys.executable, "-c", script, PYTHONPATH="tests", **variables)
    fleet.robot(**variables), fleet.console()
    check_echo(console)


@pytest.mark.parametrize("first", ["node", "bridge"])
def test_a_robot_that_loses_its_address_still_brakes_and_works(
    fleet: Fleet, console: RosNode, first: str
) -> None:
    fleet.add_far_host()
    if first == "bridge":
        bridge = fleet.robot()
        until(lambda: "connected" in bridge.output())
    script = FAST_DDS.replace("rclpy.spin(node)", 'print("ready", flush=True)' + WHEELS)
    wheels = fleet.start(sys.executable, "-c", script)
    until(wheels.output)
    if first == "node":
        fleet.robot()
    fleet.console()
    driver = console.create_publisher(Twist, "/amr_7/cmd_vel", 10)
    timer = console.create_timer(0.02, lambda: driver.publish(Twist(linear=Vector3(x=0.5))))
    until(lambda: wheels.output().endswith("0.5\n"))
    ip("address flush dev near")
    timer.cancel()
    until(lambda: wheels.output().endswith("0.0\n" * 3))
    check_echo(console)


def test_localhost_keeps_other_hosts_out_unless_they_are_static_peers(
    fleet: Fleet, console: RosNode
) -> None:
    fleet.add_far_host()
    fleet.start(*ON_FAR_HOST, sys.executable, "-c", FAST_DDS)
    fleet.console()
    fleet.robot(name="amr-8", ROS_AUTOMATIC_DISCOVERY_RANGE="LOCALHOST")
    fleet.robot(ROS_AUTOMATIC_DISCOVERY_RANGE="LOCALHOST", ROS_STATIC_PEERS=FAR)
    check_echo(console)
    assert fleet.flow("/amr-8/_flowhub/offer")
    assert not fleet.flow("/amr-8/out")
