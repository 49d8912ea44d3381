"""Services and actions."""

import time
from typing import Any

import pytest
from action_msgs.msg import GoalStatus
from rcl_interfaces.srv import GetParameters
from rclpy.action import ActionClient, ActionServer, CancelResponse
from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.task import Future
from std_srvs.srv import SetBool, Trigger
from test_msgs.action import Fibonacci
from test_msgs.srv import BasicTypes

from fleet import CONSOLE, Fleet, Program, RosNode, result, until

pytestmark = pytest.mark.usefixtures("bridges")


class Counter:
    """An action that counts to its goal, one feedback each 50 ms."""

    def __init__(self, node: RosNode, name: str = "/count") -> None:
        self.tick = Future()
        self.is_paused = False
        node.create_timer(0.05, self.advance)
        with node.paused():
            self.server = ActionServer(
                node,
                Fibonacci,
                name,
                self.execute,
                cancel_callback=lambda _: CancelResponse.ACCEPT,
                callback_group=ReentrantCallbackGroup(),
            )

    def advance(self) -> None:
        if not self.is_paused:
            tick, self.tick = self.tick, Future()
            tick.set_result(None)

    async def execute(self, goal: Any) -> Fibonacci.Result:
        sequence: list[int] = []
        while len(sequence) < goal.request.order and not goal.is_cancel_requested:
            await self.tick
            sequence.append(len(sequence))
            goal.publish_feedback(Fibonacci.Feedback(sequence=sequence))
        if goal.is_cancel_requested:
            goal.canceled()
        else:
            goal.succeed()
        return Fibonacci.Result(sequence=sequence)


def send_goal(node: RosNode, order: int, name: str = "/amr_7/count") -> tuple[Any, list[int]]:
    with node.paused():
        client, feedback = ActionClient(node, Fibonacci, name), []
    until(client.server_is_ready)
    sent = client.send_goal_async(
        Fibonacci.Goal(order=order), lambda it: feedback.append(len(it.feedback.sequence))
    )
    return result(sent), feedback


def test_each_client_gets_its_own_replies(fleet: Fleet, robot: RosNode) -> None:
    served = []

    def double(request: Any, response: Any) -> Any:
        served.append(request.int32_value)
        response.int32_value = 2 * request.int32_value
        return response

    robot.create_service(BasicTypes, "/double", double)
    clients = [fleet.node(CONSOLE).create_client(BasicTypes, "/amr_7/double") for _ in range(2)]
    until(lambda: all(client.service_is_ready() for client in clients))
    calls = [clients[it % 2].call_async(BasicTypes.Request(int32_value=it)) for it in range(8)]
    assert [result(call).int32_value for call in calls] == list(range(0, 16, 2))
    assert sorted(served) == list(range(8))
    assert [number for number in served if number % 2] == [1, 3, 5, 7]


def test_a_request_and_a_reply_may_be_large(robot: RosNode, console: RosNode) -> None:
    robot.create_service(
        BasicTypes,
        "/shout",
        lambda it, _: BasicTypes.Response(string_value=it.string_value.upper()),
    )
    request = BasicTypes.Request(string_value="abcdefg" * 300_000)
    assert console.call(BasicTypes, "/amr_7/shout", request).string_value == "ABCDEFG" * 300_000


def test_parameters_can_be_read(robot: RosNode, console: RosNode) -> None:
    robot.declare_parameter("speed", 1.5)
    request = GetParameters.Request(names=["speed"])
    [value] = console.call(GetParameters, "/amr_7/node/get_parameters", request).values
    assert value.double_value == 1.5


def test_a_service_is_available_only_while_it_is_served(robot: RosNode, console: RosNode) -> None:
    robot.create_service(Trigger, "/stay", lambda _, response: response)
    service = robot.create_service(SetBool, "/go", lambda _, response: response)
    go, stay = (
        console.create_client(SetBool, "/amr_7/go"),
        console.create_client(Trigger, "/amr_7/stay"),
    )
    until(lambda: go.service_is_ready() and stay.service_is_ready())
    robot.destroy_service(service)
    until(lambda: not go.service_is_ready())
    assert stay.service_is_ready()


def test_a_robot_calls_a_console_while_one_serves(fleet: Fleet, robot: RosNode) -> None:
    client = robot.create_client(Trigger, "/dispatch")
    until(lambda: fleet.flow("/amr-7/_flowhub/offer"))
    for text in ("first", "second"):
        assert not client.service_is_ready()
        server = fleet.node(CONSOLE, text)
        reply = Trigger.Response(message=text)
        server.create_service(Trigger, "/amr_7/dispatch", lambda *_, reply=reply: reply)
        until(client.service_is_ready)
        assert result(client.call_async(Trigger.Request())) == reply
        server.close()
        until(lambda: not client.service_is_ready())

    robot.create_service(Trigger, "/dispatch", lambda *_: Trigger.Response(message="own"))
    assert fleet.node(CONSOLE).call(Trigger, "/amr_7/dispatch", Trigger.Request()).message == "own"


def test_a_robot_runs_a_consoles_action(robot: RosNode, console: RosNode) -> None:
    Counter(console, "/amr_7/count")
    goal, feedback = send_goal(robot, 10_000, "/count")
    outcome = goal.get_result_async()
    until(lambda: feedback and goal.status == GoalStatus.STATUS_EXECUTING)
    result(goal.cancel_goal_async())
    assert result(outcome).status == GoalStatus.STATUS_CANCELED
    assert feedback == list(range(1, len(feedback) + 1))


def test_an_action_gives_all_its_feedback_and_its_result(robot: RosNode, console: RosNode) -> None:
    Counter(robot)
    goal, feedback = send_goal(console, 8)
    outcome = result(goal.get_result_async())
    assert outcome.status == GoalStatus.STATUS_SUCCEEDED
    assert list(outcome.result.sequence) == list(range(8))
    assert feedback == list(range(1, 9))


def test_an_action_can_be_cancelled(robot: RosNode, console: RosNode) -> None:
    Counter(robot)
    goal, feedback = send_goal(console, 10_000)
    outcome = goal.get_result_async()
    until(lambda: feedback and goal.status == GoalStatus.STATUS_EXECUTING)
    assert len(result(goal.cancel_goal_async()).goals_canceling) == 1
    assert result(outcome).status == GoalStatus.STATUS_CANCELED


def test_a_result_that_comes_during_a_restart_of_the_hub_arrives(
    fleet: Fleet, robot: RosNode, console: RosNode
) -> None:
    counter = Counter(robot)
    counter.is_paused = True
    goal, _ = send_goal(console, 3)
    outcome = goal.get_result_async()
    time.sleep(0.5)
    fleet.hub.stop()
    counter.is_paused = False
    fleet.start_hub()
    assert list(result(outcome).result.sequence) == [0, 1, 2]


def test_an_action_outlasts_a_restart_of_the_hub(
    fleet: Fleet, bridges: tuple[Program, Program], robot: RosNode, console: RosNode
) -> None:
    counter = Counter(robot)
    counter.is_paused = True
    goal, _ = send_goal(console, 3)
    outcome = goal.get_result_async()
    time.sleep(0.5)
    fleet.hub.stop()
    until(lambda: "has gone" in bridges[1].output())
    fleet.start_hub()
    # The service takes new goals while the first is still open.
    second, _ = send_goal(console, 1)
    assert second.accepted
    counter.is_paused = False
    assert list(result(outcome).result.sequence) == [0, 1, 2]
