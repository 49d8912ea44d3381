"""Other people's tools decode bridged flows by the definitions that those carry."""

import json
import sys

import pytest
from geometry_msgs.msg import Twist, Vector3
from rclpy.action import ActionServer
from rclpy.qos import qos_profile_sensor_data
from rosbags.highlevel import AnyReader
from sensor_msgs.msg import LaserScan
from std_msgs.msg import Header
from test_msgs.action import Fibonacci

from fleet import FLOWHUB, ROBOT, ROOT, Fleet, RosNode, until

SCAN = LaserScan(header=Header(frame_id="laser"), range_max=30.0, ranges=[1.0, 2.5, 4.0])


def start_scans(node: RosNode) -> None:
    publisher = node.create_publisher(LaserScan, "/scan", qos_profile_sensor_data)
    node.create_timer(0.05, lambda: publisher.publish(SCAN))


@pytest.mark.parametrize("source", ["node", "files"])
def test_rosbags_reads_a_recording(fleet: Fleet, console: RosNode, source: str) -> None:
    robot = fleet.node(ROBOT, describes_types=source == "node")
    start_scans(robot)
    robot.listen(Twist, "/cmd_vel")
    with robot.paused():
        server = ActionServer(robot, Fibonacci, "/count", lambda _: Fibonacci.Result())
    feedback = Fibonacci.Impl.FeedbackMessage(feedback=Fibonacci.Feedback(sequence=[1, 2]))
    robot.create_timer(0.05, lambda: server._handle.publish_feedback(feedback))
    fleet.robot(name="amr7", AMENT_PREFIX_PATH=sys.prefix if source == "files" else "")
    fleet.console()
    driver = console.create_publisher(Twist, "/amr7/cmd_vel", 10)
    console.create_timer(0.05, lambda: driver.publish(Twist(linear=Vector3(x=0.5))))
    names = ["/amr7/scan", "/amr7/cmd_vel", "/amr7/count/_action/feedback"]
    until(lambda: all(map(fleet.flow, names)))
    path = fleet.directory / "run.mcap"
    fleet.run("record", "/amr7/**", "--out", str(path), "--count", "100")

    with AnyReader([path]) as bag:
        last = {it.topic: bag.deserialize(data, it.msgtype) for it, _, data in bag.messages()}
    scan, command, progress = (last[name] for name in names)
    assert (scan.header.frame_id, list(scan.ranges)) == ("laser", [1.0, 2.5, 4.0])
    assert command.linear.x == 0.5
    assert list(progress.feedback.sequence) == [1, 2]


def test_foxgloves_client_decodes_a_scan(fleet: Fleet, robot: RosNode) -> None:
    start_scans(robot)
    fleet.robot()
    server = fleet.start(FLOWHUB, "foxglove", "--listen", "127.0.0.1:8765")
    until(lambda: "8765" in server.output() and fleet.flow("/amr-7/scan"))
    script = ROOT / "tests/foxglove/client/view.js"
    viewer = fleet.start("node", str(script), "ws://127.0.0.1:8765", "/amr-7/scan")
    assert viewer.process.wait(30) == 0
    scan = json.loads(viewer.output())["message"]
    assert (scan["header"]["frame_id"], scan["range_max"]) == ("laser", 30)
    assert scan["ranges"] == [1, 2.5, 4]
