"""cmd_vel: fresh commands, then a zero, and otherwise silence."""

import signal
import time
from typing import Any

import pytest
from geometry_msgs.msg import Twist, TwistStamped, Vector3
from std_msgs.msg import Header

from fleet import Fleet, Program, RosNode, until

FORWARD = Twist(linear=Vector3(x=0.5))
Bridges = tuple[Program, Program]


def drive(robot: RosNode, console: RosNode, command: Any) -> tuple[Any, list[Any]]:
    heard = robot.listen(type(command), "/cmd_vel", 100)
    publisher = console.create_publisher(type(command), "/amr_7/cmd_vel", 10)
    until(lambda: heard[-3:] == [command] * 3, lambda: publisher.publish(command))
    return publisher, heard


def test_it_is_silent_until_driven_and_again_after_the_brake(
    fleet: Fleet, bridges: Bridges, robot: RosNode, console: RosNode
) -> None:
    unasked = robot.listen(Twist, "/cmd_vel")
    console.matched_publisher(Twist, "/amr_7/cmd_vel")
    until(lambda: robot.count_publishers("/cmd_vel"))
    time.sleep(1)
    assert unasked == []

    _, heard = drive(robot, console, FORWARD)
    assert fleet.flow("/amr-7/cmd_vel")["grant"]["class"] == "command"
    until(lambda: heard[-3:] == [Twist()] * 3)
    count = len(heard)
    time.sleep(1)
    assert len(heard) == count


@pytest.mark.parametrize("cause", ["console dies", "hub dies", "bridge ends", "hold"])
def test_it_brakes(
    fleet: Fleet, bridges: Bridges, robot: RosNode, console: RosNode, cause: str
) -> None:
    publisher, heard = drive(robot, console, FORWARD)
    timer = console.create_timer(0.02, lambda: publisher.publish(FORWARD))
    match cause:
        case "console dies":
            bridges[1].stop(signal.SIGKILL)
        case "hub dies":
            fleet.hub.stop(signal.SIGKILL)
        case "bridge ends":
            assert bridges[0].stop() == 0
        case "hold":
            fleet.run("hold", "amr-7", "--timeout", "20s")
    until(lambda: heard[-3:] == [Twist()] * 3)
    timer.cancel()


def test_a_stamped_zero_keeps_the_frame_and_the_clock(
    bridges: Bridges, robot: RosNode, console: RosNode
) -> None:
    command = TwistStamped(header=Header(frame_id="base"), twist=FORWARD)
    command.header.stamp.sec = 100
    _, heard = drive(robot, console, command)
    until(lambda: heard[-1].twist == Twist())
    header = heard[-1].header
    assert header.frame_id == "base"
    assert 100 < header.stamp.sec + header.stamp.nanosec / 1e9 < 130


def test_the_wrong_kind_of_twist_is_named(
    bridges: Bridges, robot: RosNode, console: RosNode
) -> None:
    robot.listen(TwistStamped, "/cmd_vel")
    console.create_publisher(Twist, "/amr_7/cmd_vel", 10)
    warning = "/amr_7/cmd_vel is geometry_msgs/msg/TwistStamped on the robot"
    until(lambda: warning in bridges[1].output())


def test_commands_that_waited_for_a_frozen_bridge_are_dropped(
    bridges: Bridges, robot: RosNode, console: RosNode
) -> None:
    publisher, heard = drive(robot, console, FORWARD)
    stale = Twist(linear=Vector3(x=9.0))
    bridges[1].send(signal.SIGSTOP)
    time.sleep(0.1)
    for _ in range(5):
        publisher.publish(stale)
    time.sleep(1)
    bridges[1].send(signal.SIGCONT)
    time.sleep(0.5)
    until(lambda: heard[-1] == FORWARD, lambda: publisher.publish(FORWARD))
    assert stale not in heard
