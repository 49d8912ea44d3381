"""Topics of each kind, both ways."""

import array
import random
import signal
import time

import pytest
from rclpy.duration import Duration
from rclpy.qos import QoSProfile, ReliabilityPolicy, qos_profile_sensor_data
from sensor_msgs.msg import Image, LaserScan
from std_msgs.msg import String

from fleet import CONSOLE, ROBOT, Fleet, Program, RosNode, latched, until

pytestmark = pytest.mark.usefixtures("bridges")


def texts(messages: list[String]) -> list[str]:
    return [message.data for message in messages]


def image(number: int) -> Image:
    return Image(height=number, data=array.array("B", random.Random(number).randbytes(2**20 + 1)))


def test_a_reliable_topic_arrives_whole_and_in_order(robot: RosNode, console: RosNode) -> None:
    heard = console.listen(String, "/amr_7/chatter", 500)
    publisher = robot.matched_publisher(String, "/chatter", 500)
    until(lambda: heard, lambda: publisher.publish(String()))
    sent = [str(number) for number in range(400)]
    for text in sent:
        publisher.publish(String(data=text))
    until(lambda: heard[-1].data == sent[-1])
    assert [text for text in texts(heard) if text] == sent


def test_qos_maps_to_the_flow_and_back(fleet: Fleet, robot: RosNode, console: RosNode) -> None:
    qos = QoSProfile(
        depth=5,
        reliability=ReliabilityPolicy.BEST_EFFORT,
        lifespan=Duration(seconds=3),
        deadline=Duration(seconds=0.1),
    )
    heard = console.listen(LaserScan, "/amr_7/scan", qos)
    publisher = robot.create_publisher(LaserScan, "/scan", qos)
    scan = LaserScan(range_max=30.0, ranges=[number / 8 for number in range(720)])
    until(lambda: heard, lambda: publisher.publish(scan))
    assert heard[0] == scan
    granted = fleet.flow("/amr-7/scan")["grant"]
    assert (granted["class"], granted["ttl_us"]) == ("telemetry", 3_000_000)
    [shown] = console.get_publishers_info_by_topic("/amr_7/scan")
    assert shown.qos_profile.reliability == ReliabilityPolicy.BEST_EFFORT


def test_a_topic_is_read_only_while_it_is_wanted(
    fleet: Fleet, robot: RosNode, console: RosNode
) -> None:
    publisher = robot.create_publisher(String, "/chatter", 10)
    until(lambda: "/amr_7/chatter" in console.topics())
    for visit in ("first", "second"):
        assert publisher.get_subscription_count() == 0
        viewer = fleet.node(CONSOLE, visit)
        heard = viewer.listen(String, "/amr_7/chatter")
        until(heard.copy, lambda visit=visit: publisher.publish(String(data=visit)))  # type: ignore[misc]
        assert heard[0].data == visit
        viewer.close()
        until(lambda: publisher.get_subscription_count() == 0)


def test_consoles_send_on_a_topic_that_the_robot_publishes_too(
    fleet: Fleet, robot: RosNode, console: RosNode
) -> None:
    heard = robot.listen(String, "/say")
    own = robot.create_publisher(String, "/say", 10)
    fleet.console(domain=3)
    senders = [it.matched_publisher(String, "/amr_7/say") for it in (console, fleet.node(3))]
    until(lambda: robot.count_publishers("/say") == 2 and fleet.flow("/amr-7/say/_from/operator_2"))
    echoed = console.listen(String, "/amr_7/say")
    until(lambda: "operator" in str(fleet.flow("/amr-7/say").get("subscribers")))
    until(lambda: own.get_subscription_count() == 2)
    for number, publisher in enumerate([*senders, own]):
        publisher.publish(String(data=str(number)))
    until(lambda: len(heard) == 3 and len(echoed) == 2)
    time.sleep(0.5)
    assert (sorted(texts(heard)), sorted(texts(echoed))) == (["0", "1", "2"], ["0", "2"])


def test_a_single_message_from_a_passing_publisher_arrives(fleet: Fleet, robot: RosNode) -> None:
    heard = robot.listen(String, "/goal")
    passing = fleet.node(CONSOLE)
    publisher = passing.matched_publisher(String, "/amr_7/goal")
    publisher.publish(String(data="dock"))
    assert publisher.wait_for_all_acked(Duration(seconds=20))
    passing.close()
    assert texts(until(lambda: heard)) == ["dock"]


def test_late_joiners_get_every_publishers_latched_messages(fleet: Fleet, robot: RosNode) -> None:
    for name in "ab":
        fleet.node(ROBOT, name).create_publisher(String, "/tf_static", latched()).publish(
            String(data=name)
        )
    history = robot.create_publisher(String, "/tf_static", latched(3))
    for text in "xcde":
        history.publish(String(data=text))

    def join(domain: int) -> RosNode:
        viewer = fleet.node(domain)
        heard = viewer.listen(String, "/amr_7/tf_static", latched(100))
        until(lambda: len(heard) >= 5)
        assert sorted(texts(heard)) == list("abcde")
        return viewer

    fleet.console(domain=3)
    until(lambda: robot.count_publishers("/tf_static") == 3)
    # They get it from the nodes, from the console's bridge, and from the hub.
    for viewer in [join(CONSOLE), join(CONSOLE), join(3)]:
        viewer.close()
    until(lambda: history.get_subscription_count() == 0)
    join(CONSOLE)


def test_a_late_joiner_gets_no_value_that_its_publisher_has_replaced(
    fleet: Fleet, robot: RosNode, console: RosNode
) -> None:
    def check(expected: list[str], domain: int) -> None:
        late = fleet.node(domain, "late").listen(String, "/amr_7/mode", latched(10))
        until(lambda: expected[-1] in texts(late))
        assert texts(late) == expected

    fleet.console(domain=3)
    publisher = robot.create_publisher(String, "/mode", latched())
    heard = console.listen(String, "/amr_7/mode", latched(10))
    for text in "abc":
        publisher.publish(String(data=text))
        until(lambda text=text: text in texts(heard))  # type: ignore[misc]
    assert texts(heard) == ["a", "b", "c"]
    check(["c"], CONSOLE)
    check(["c"], 3)

    robot.create_publisher(String, "/mode", latched()).publish(String(data="other"))
    until(lambda: "other" in texts(heard))
    fleet.console(domain=4)
    check(["c", "other"], 4)


def test_a_busy_publisher_pushes_out_no_latched_message(
    fleet: Fleet, robot: RosNode, console: RosNode
) -> None:
    quiet, busy = (robot.create_publisher(String, "/state", latched()) for _ in range(2))
    quiet.publish(String(data="quiet"))
    heard = console.listen(String, "/amr_7/state", latched(1000))
    until(lambda: heard)
    for number in range(300):
        busy.publish(String(data=str(number)))
        time.sleep(0.002)
    until(lambda: "299" in texts(heard))
    fleet.console(domain=3)
    late = fleet.node(3).listen(String, "/amr_7/state", latched(1000))
    until(lambda: {"quiet", "299"} <= set(texts(late)))


def test_a_latched_message_goes_to_the_robot(fleet: Fleet, console: RosNode) -> None:
    console.create_publisher(Image, "/amr_7/map", latched()).publish(image(1))
    for name in ("first", "second"):
        heard = fleet.node(ROBOT, name).listen(Image, "/map", latched())
        assert until(heard.copy) == [image(1)]


def test_a_consoles_latched_message_goes_with_its_publisher(
    fleet: Fleet, bridges: tuple[Program, Program], robot: RosNode, console: RosNode
) -> None:
    def late_joiner_gets() -> list[str]:
        heard = fleet.node(ROBOT, "late").listen(String, "/mode", latched(10))
        until(lambda: "staying" in texts(heard))
        time.sleep(0.5)
        return texts(heard)

    heard = robot.listen(String, "/mode", latched(10))
    fleet.bridge("console", 3, "", "--credential", fleet.credential("bob", "operator"))
    for node, text in [(console, "leaving"), (fleet.node(3), "staying")]:
        node.create_publisher(String, "/amr_7/mode", latched()).publish(String(data=text))
    until(lambda: set(texts(heard)) == {"leaving", "staying"})
    console.close()
    until(lambda: robot.count_publishers("/mode") == 1)
    assert late_joiner_gets() == ["staying"]

    # The hub still has both values.
    bridges[0].stop()
    until(lambda: robot.count_publishers("/mode") == 0)
    fleet.robot()
    assert late_joiner_gets() == ["staying"]


@pytest.mark.parametrize("qos", [QoSProfile(depth=10), qos_profile_sensor_data], ids=["r", "b"])
def test_images_of_a_mebibyte_arrive(robot: RosNode, console: RosNode, qos: QoSProfile) -> None:
    heard = console.listen(Image, "/amr_7/image", qos)
    publisher = robot.create_publisher(Image, "/image", qos)
    until(lambda: heard, lambda: publisher.publish(Image()))
    sent = [image(number) for number in range(1, 16)]
    for message in sent:
        # The pacer starts afresh after a pause.
        time.sleep(0.6 if message.height < 3 else 0)
        publisher.publish(message)
        until(lambda message=message: heard[-1].height == message.height)  # type: ignore[misc]
    assert heard[-len(sent) :] == sent


def test_a_stalled_console_blocks_no_node_and_the_shed_are_counted(
    fleet: Fleet, bridges: tuple[Program, Program], robot: RosNode, console: RosNode
) -> None:
    heard = console.listen(String, "/amr_7/bulk", 1000)
    publisher = robot.create_publisher(String, "/bulk", 10)
    until(lambda: heard, lambda: publisher.publish(String()))
    bridges[1].send(signal.SIGSTOP)
    count = 400
    for number in range(count):
        publisher.publish(String(data=f"{number:<30000}"))
        assert publisher.wait_for_all_acked(Duration(seconds=20))
    bridges[1].send(signal.SIGCONT)

    def numbers() -> list[int]:
        return [int(text) for text in texts(heard) if text]

    until(lambda: numbers()[-1:] == [count - 1])
    assert numbers()[-10:] == list(range(count - 10, count))
    assert numbers() == sorted(set(numbers()))
    shed = count - len(numbers())
    assert shed > 0
    until(lambda: fleet.flow("/amr-7/bulk")["publisher_drops"] == {"queue_full": shed})
