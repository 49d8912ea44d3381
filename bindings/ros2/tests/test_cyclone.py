"""Cyclone DDS, with the names and the request header that rmw_cyclonedds uses."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pytest
from cyclonedds.core import Policy, Qos
from cyclonedds.domain import Domain, DomainParticipant
from cyclonedds.idl import IdlStruct, types
from cyclonedds.pub import DataWriter
from cyclonedds.sub import DataReader
from cyclonedds.topic import Topic
from std_msgs.msg import String
from std_srvs.srv import SetBool

from fleet import CONSOLE, ROBOT, RosNode, latched, result, until

pytestmark = pytest.mark.usefixtures("bridges")

LOCALHOST = """<CycloneDDS><Domain>
  <General><Interfaces><NetworkInterface address="127.0.0.1"/></Interfaces>
    <AllowMulticast>false</AllowMulticast></General>
  <Discovery><ParticipantIndex>auto</ParticipantIndex>
    <Peers><Peer address="127.0.0.1"/></Peers></Discovery>
</Domain></CycloneDDS>"""
RELIABLE = Qos(Policy.Reliability.Reliable(10**8), Policy.History.KeepLast(10))


@dataclass
class Text(IdlStruct, typename="std_msgs::msg::dds_::String_"):
    data: str


@dataclass
class Request(IdlStruct, typename="std_srvs::srv::dds_::SetBool_Request_"):
    client: types.uint64
    number: types.int64
    data: bool


@dataclass
class Reply(IdlStruct, typename="std_srvs::srv::dds_::SetBool_Response_"):
    client: types.uint64
    number: types.int64
    success: bool
    message: str


class Cyclone:
    def __init__(self, domain: int) -> None:
        self.domain = Domain(domain, LOCALHOST)
        self.participant = DomainParticipant(domain)

    def writer(self, kind: type, topic: str, qos: Qos = RELIABLE) -> DataWriter:
        return DataWriter(self.participant, Topic(self.participant, topic, kind), qos)

    def reader(self, kind: type, topic: str, qos: Qos = RELIABLE) -> DataReader:
        return DataReader(self.participant, Topic(self.participant, topic, kind), qos)

    def close(self) -> None:
        self.participant.__del__()
        self.domain.__del__()


@pytest.fixture
def cyclone() -> Iterator[dict[int, Cyclone]]:
    sides = {domain: Cyclone(domain) for domain in (ROBOT, CONSOLE)}
    yield sides
    for side in sides.values():
        side.close()


def take(reader: DataReader) -> list[Any]:
    return [sample for sample in reader.take(10) if sample.sample_info.valid_data]


def test_topics_go_both_ways_with_fast_dds(
    cyclone: dict[int, Cyclone], robot: RosNode, console: RosNode
) -> None:
    writer, heard = cyclone[ROBOT].writer(Text, "rt/up"), console.listen(String, "/amr_7/up")
    until(lambda: heard, lambda: writer.write(Text("from Cyclone")))
    assert heard[0].data == "from Cyclone"

    reader = cyclone[ROBOT].reader(Text, "rt/down")
    console.matched_publisher(String, "/amr_7/down").publish(String(data="x" * 2**20))
    assert until(lambda: take(reader)) == [Text("x" * 2**20)]

    robot.create_publisher(String, "/name", latched()).publish(String(data="amr"))
    qos = RELIABLE + Qos(Policy.Durability.TransientLocal)
    late = cyclone[CONSOLE].reader(Text, "rt/amr_7/name", qos)
    assert until(lambda: take(late)) == [Text("amr")]


@pytest.mark.parametrize("server", ["Cyclone", "Fast DDS"])
def test_clients_of_both_kinds_call_a_server_of_either(
    cyclone: dict[int, Cyclone], robot: RosNode, console: RosNode, server: str
) -> None:
    if server == "Cyclone":
        asked = cyclone[ROBOT].reader(Request, "rq/setRequest")
        answers = cyclone[ROBOT].writer(Reply, "rr/setReply")

        def serve() -> None:
            for it in take(asked):
                answers.write(Reply(it.client, it.number, it.data, server))

        timer = robot.create_timer(0.01, serve)
    else:
        robot.create_service(
            SetBool, "/set", lambda it, _: SetBool.Response(success=it.data, message=server)
        )

    replies = cyclone[CONSOLE].reader(Reply, "rr/amr_7/setReply")
    requests = cyclone[CONSOLE].writer(Request, "rq/amr_7/setRequest")
    client = console.create_client(SetBool, "/amr_7/set")
    until(lambda: client.service_is_ready() and requests.get_matched_subscriptions())
    until(replies.get_matched_publications)
    for number, data in enumerate([True, False, True], 40):
        requests.write(Request(7, number, data))
        call = client.call_async(SetBool.Request(data=not data))
        assert until(lambda: take(replies)) == [Reply(7, number, data, server)]
        assert result(call) == SetBool.Response(success=not data, message=server)
    if server == "Cyclone":
        timer.cancel()
