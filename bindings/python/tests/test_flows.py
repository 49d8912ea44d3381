import array
import ctypes
import pickle
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import PATIENCE

import flowhub
from flowhub import Qos, Stop


def wait_until_queued(client, count):
    """Each call is a round trip behind the messages, so this does not spin."""
    while client.ledger().received < count:
        client.call("/hub/stats", timeout=PATIENCE)


def test_every_kind_of_payload_arrives_as_its_bytes(client, name):
    subscriber, publisher = client.subscribe(name), client.publisher(name, Qos.reliable())
    large = bytes(range(256)) * 8192
    cases = [
        (b"", b""),
        (b"\0\xff", b"\0\xff"),
        ("größe", "größe".encode()),
        (bytearray(b"ab"), b"ab"),
        (memoryview(b"abcd")[::2], b"ac"),
        (array.array("H", [257]), b"\1\1"),
        (large, large),
    ]
    for sequence, (payload, expected) in enumerate(cases, 1):
        publisher.publish(payload)
        message = subscriber.recv(PATIENCE)
        assert (message.sequence, message.payload) == (sequence, expected)
    for payload in [5, None, [1], {"x": 1}]:
        with pytest.raises(TypeError, match="bytes-like"):
            publisher.publish(payload)


def test_many_messages_go_in_one_call(client, name):
    subscriber, publisher = client.subscribe(name), client.publisher(name, Qos.reliable())
    payloads = [str(number).encode() * (number % 7) for number in range(5000)]
    payloads[77] = bytes(100_000)
    publisher.publish_many(iter(payloads))
    assert publisher.try_publish_many(["größe", bytearray(b"ab")]) == 2
    payloads += ["größe".encode(), b"ab"]
    messages = []
    while len(messages) < len(payloads):
        batch = subscriber.recv_many(100, PATIENCE)
        assert 1 <= len(batch) <= 100
        messages += batch
    assert [(it.sequence, it.payload) for it in messages] == list(enumerate(payloads, 1))

    for wrong in ["text", b"bytes", [b"fine", 5]]:
        with pytest.raises(TypeError):
            publisher.publish_many(wrong)
    with pytest.raises(flowhub.Error, match="bytes"):
        publisher.publish_many([b"fine", bytes(17 << 20)])
    with pytest.raises(flowhub.InvalidError, match="at least 1"):
        subscriber.recv_many(0)
    assert client.ledger().published == len(payloads)


def test_a_message_describes_its_flow(client, name):
    schema = flowhub.Schema("Pose", "json", "jsonschema", b"{}")
    qos = Qos.reliable(ttl=60, max_rate=50, burst=3, priority="high", deadline=70, latched=True)
    publisher = client.publisher(name, qos, codec="json", schema=schema)
    publisher.publish('{"x": 1.5}')
    publisher.flush(PATIENCE)
    message = client.subscribe(name, schema="Pose", must_exist=True).recv(PATIENCE)
    flow = message.flow
    assert (flow.name, flow.publisher, flow.codec) == (name, client.name, "json")
    assert (flow.qos, flow.schema, publisher.status().grant) == (qos, schema, qos)
    assert message.json() == {"x": 1.5}
    assert 0 < message.age < 60
    assert {flow: 1}[message.flow] == 1


def test_a_late_subscriber_gets_the_kept_messages(client, name):
    publisher = client.publisher(name, Qos.reliable(keep_last=2))
    for payload in "abc":
        publisher.publish(payload)
    publisher.flush(PATIENCE)
    subscriber = client.subscribe(name)
    assert [subscriber.recv(PATIENCE).payload for _ in range(2)] == [b"b", b"c"]
    assert publisher.status().grant == Qos.reliable(latched=True, keep_last=2)


def test_the_status_says_what_the_hub_changed(client, name):
    publisher = client.publisher(f"{name}/cmd_vel", Qos.reliable())
    status = publisher.status()
    assert (status.state, status.grant, status.subscribed) == ("active", Qos.command(), False)
    assert "carries commands" in status.changes[0]
    with pytest.raises(TimeoutError):
        publisher.wait_subscribed(0.01)
    with client.subscribe(f"{name}/*"):
        publisher.wait_subscribed(PATIENCE)
        assert publisher.status().subscribed


def test_a_publisher_waits_until_its_subscriber_has_taken_the_message(client, name):
    publisher = client.publisher(name, Qos.reliable())
    publisher.publish(b"unheard")
    with pytest.raises(flowhub.UndeliveredError) as raised:
        publisher.wait_delivered(PATIENCE)
    assert (raised.value.missed, publisher.status().away) == (0, 0)
    with client.subscribe(name) as subscriber:
        publisher.publish(b"dock")
        with pytest.raises(TimeoutError):
            publisher.wait_delivered(0.05)
        assert subscriber.recv(PATIENCE).payload == b"dock"
        publisher.wait_delivered(PATIENCE)


def test_threads_share_a_flow_and_lose_nothing(client, name):
    subscriber, publisher = client.subscribe(name), client.publisher(name, Qos.reliable())
    expected = [b"%01000d" % number for number in range(6000)]
    with ThreadPoolExecutor(6) as pool:
        taken = [
            pool.submit(lambda: [subscriber.recv(PATIENCE).payload for _ in range(2000)])
            for _ in range(3)
        ]
        for part in range(3):
            pool.submit(lambda part=part: [publisher.publish(each) for each in expected[part::3]])
        assert sorted(payload for future in taken for payload in future.result()) == expected
    ledger = client.ledger()
    assert (ledger.published, ledger.delivered, ledger.queued) == (6000, 6000, 0)


def test_a_full_flow_pushes_back(client, name):
    subscriber = client.subscribe(name)
    publisher = client.publisher(name, Qos.reliable(max_rate=0.001, burst=1))
    accepted = 0
    while publisher.try_publish(b"in"):
        accepted += 1
    with pytest.raises(flowhub.TimedOutError):
        publisher.publish(b"out", timeout=0.02)
    assert subscriber.recv(PATIENCE).payload == b"in"
    assert client.ledger().published == accepted


def test_a_message_that_expires_in_the_queue_is_a_gap(client, name):
    subscriber, publisher = client.subscribe(name), client.publisher(name, Qos.reliable(ttl=1))
    publisher.publish(b"stale")
    wait_until_queued(client, 1)
    time.sleep(1)
    publisher.publish(b"fresh")
    message = subscriber.recv(PATIENCE)
    assert message.payload == b"fresh"
    assert message.gaps == [flowhub.Gap(message.flow, 1, "expired")]
    assert client.ledger().drops["expired"] == 1


def test_a_command_that_expires_while_another_thread_has_the_gil_is_not_given(client, python, name):
    commands = client.commands(name)
    program = f"""
import flowhub, time
publisher = flowhub.connect().publisher({name!r}, flowhub.Qos.command(ttl=0.1, deadline=1))
publisher.wait_subscribed()
while True:
    publisher.publish(b"go")
    time.sleep(0.01)
"""
    sender = python("-c", program)
    while isinstance(commands.recv(), Stop):
        pass

    def hold_the_gil():
        # Calls through PyDLL keep it. Commands arrive and wake the receiver, and then no more do.
        libc = ctypes.PyDLL(None)
        libc.usleep(200_000)
        libc.kill(sender.pid, signal.SIGKILL)
        libc.usleep(200_000)
        released.set()

    released, timer = threading.Event(), threading.Timer(0.05, hold_the_gil)
    interval = sys.getswitchinterval()
    # Neither thread is made to give way, so the receiver runs only before or after all of that.
    sys.setswitchinterval(PATIENCE)
    try:
        timer.start()
        drive = commands.recv()
        while not released.is_set():
            drive = commands.recv()
        timer.join()
    finally:
        sys.setswitchinterval(interval)
    assert isinstance(drive, Stop)
    assert client.ledger().drops["expired"] >= 1


def test_events_come_in_order(client, name):
    events = client.subscribe(name).events()
    with client.publisher(name, Qos.reliable(deadline=0.05)) as publisher:
        publisher.publish(b"only")
        opened, message, missed = next(events), next(events), next(events)
    assert opened == flowhub.FlowOpened(message.flow)
    assert missed == flowhub.DeadlineMissed(message.flow)
    closed = next(events)
    assert (closed.flow, closed.reason, closed.cause) == (message.flow, "publisher_stopped", None)


def test_a_flow_that_the_options_refuse_is_reported(client, name):
    subscriber = client.subscribe(f"{name}/*", reliability="reliable")
    with client.publisher(f"{name}/a", Qos.telemetry()):
        assert subscriber.next_event(PATIENCE).code == "qos_not_acceptable"
    with client.publisher(f"{name}/b", Qos.telemetry()), pytest.raises(flowhub.RefusedError):
        subscriber.recv(PATIENCE)


def test_a_subscriber_may_ask_for_less(client, name):
    subscriber = client.subscribe(name, reliability="best_effort", max_rate=5, ttl=40)
    with client.publisher(name, Qos.reliable()):
        assert subscriber.next_event(PATIENCE).flow.qos == Qos.telemetry(max_rate=5, ttl=40)


def test_closing_ends_a_loop_in_another_thread(client, name):
    for close in [lambda subscriber: subscriber.close(), lambda _: client.close()]:
        subscriber = client.subscribe(name)
        assert subscriber.try_recv() is None
        threading.Timer(0.02, close, [subscriber]).start()
        assert list(subscriber) == []
        with pytest.raises(flowhub.ClosedError):
            subscriber.recv()


def test_a_command_receiver_says_why_to_stop(hub, client, name):
    def next_change(last):
        return next(drive for drive in commands if drive != last)

    commands, lasting = client.commands(name), Qos.command(ttl=5, deadline=5)
    assert commands.recv() == Stop("deadline")
    first = client.publisher(name, lasting)
    first.publish(b"go")
    assert next_change(Stop("deadline")).payload == b"go"
    assert commands.try_recv() is None
    with hub.connect() as other, other.publisher(name, lasting, take=True) as second:
        assert commands.recv() == Stop("taken_over")
        second.publish(b"mine")
        assert commands.recv().payload == b"mine"
    assert commands.recv() == Stop("closed")
    with pytest.raises(flowhub.FlowClosedError) as caught:
        first.publish(b"again")
    assert caught.value.cause == first.status().error.cause == "taken_over"
    commands.close()
    assert list(commands) == [Stop("closed")]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda client: client.subscribe("/a//b"), "/a//b"),
        (lambda client: client.subscribe("a", ttl=-1), "-1 is not a time"),
        (lambda client: client.subscribe("a", reliability="sure"), "best_effort"),
        (lambda client: client.subscribe("a").recv(float("nan")), "not a number"),
        (lambda client: client.publisher("/a/*", Qos.reliable()), r"\*"),
        (lambda client: client.publisher("a", Qos.reliable(ttl=0)), "at least 1 ms"),
        (lambda client: client.publisher("a", Qos.reliable(priority="top")), "top"),
        (lambda client: client.call("a", float("inf")), "JSON"),
        (lambda client: client.call("a", 2**64), "rounded"),
    ],
)
def test_a_bad_argument_names_its_cause(client, call, cause):
    with pytest.raises(flowhub.InvalidError, match=cause):
        call(client)


def test_a_class_name_is_no_qos(client):
    with pytest.raises(TypeError, match="must be a Qos"):
        client.publisher("a", "reliable")


def test_refusals_have_codes_and_survive_pickling(client, name):
    with pytest.raises(flowhub.RefusedError) as caught:
        client.subscribe(name, must_exist=True)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.code, str(copy)) == ("no_such_flow", str(caught.value))
    with pytest.raises(flowhub.TooLargeError, match="limit of 4"):
        client.publisher(name, Qos.reliable(max_message_bytes=4)).publish(b"12345")


def test_a_grant_below_the_minimum_is_refused_at_either_end(client, name):
    minimum = flowhub.Minimum(ttl=2)
    with pytest.raises(flowhub.RefusedError, match="its TTL is 1s, not 2s"):
        client.publisher(name, Qos.telemetry(), minimum=minimum)
    with client.publisher(name, Qos.telemetry()):
        subscriber = client.subscribe(name, minimum=minimum)
        with pytest.raises(flowhub.RefusedError, match="below the minimum"):
            subscriber.recv(PATIENCE)


def test_a_refused_flow_is_logged_once_and_does_not_end_a_control_loop(client, name, caplog):
    with client.publisher(name, Qos.telemetry()):
        commands = client.commands(name)
        drives = iter(commands)
        assert all(isinstance(next(drives), Stop) for _ in range(3))
        with pytest.raises(flowhub.RefusedError, match="class"):
            commands.check()
    assert caplog.text.count("no commands can come") == 1


def test_a_group_goes_on_where_a_member_has_stopped(client, name):
    first = client.subscribe(name, group="workers")
    publisher = client.publisher(name, flowhub.Qos.reliable())
    second = client.subscribe(name, group="workers")
    publisher.publish_many([b"a", b"b"])
    assert first.recv(PATIENCE).payload == b"a"
    first.acknowledge()
    first.close()
    assert second.recv(PATIENCE).payload == b"b"

    # A member that fails has not finished with its message.
    third = client.subscribe(name, group="workers")
    second.close()
    assert third.recv(PATIENCE).payload == b"b"
