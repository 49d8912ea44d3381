"""The client's life within a process: credentials, signals, exits, forks and lost hubs."""

import asyncio
import signal
from pathlib import Path

import pytest
from conftest import PATIENCE

import flowhub
from flowhub import Qos, Stop

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_console_example_drives_the_robot_example(python):
    robot, console = python(EXAMPLES / "robot.py"), python(EXAMPLES / "console.py")
    output, errors = console.communicate()
    assert (console.returncode, errors) == (0, "")
    assert output.endswith("emergency stop: {'stopped': True}\n")
    assert "driven by operator\n" in iter(robot.stdout.readline, "stopped: emergency stop\n")
    robot.send_signal(signal.SIGINT)
    assert (robot.communicate()[1], robot.returncode) == ("", 0)


@pytest.mark.parametrize(
    "wait",
    [
        "client.subscribe('silent').recv()",
        "client.serve('unused').recv()",
        "client.publisher('unheard', flowhub.Qos.reliable()).wait_subscribed()",
        "service = client.serve('stuck'); client.call('stuck', timeout=3600)",
        "asyncio.run(listen())",
    ],
)
def test_ctrl_c_ends_a_wait_during_which_other_threads_run(python, wait):
    program = f"""
import asyncio, flowhub, signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
async def listen():
    async with flowhub.aio.connect() as client:
        await (await client.subscribe('silent')).recv()
client = flowhub.connect()
threading.Timer(0.1, print, ['waiting']).start()
{wait}
"""
    process = python("-c", program)
    assert process.stdout.readline() == "waiting\n"
    process.send_signal(signal.SIGINT)
    assert process.communicate()[1].endswith("KeyboardInterrupt\n")


def test_a_script_that_just_ends_still_delivers(client, python, name):
    subscriber = client.subscribe(name)
    program = f"""
import flowhub, threading
client = flowhub.connect()
threading.Thread(target=list, args=[client.subscribe('silent')], daemon=True).start()
publisher = client.publisher({name!r}, flowhub.Qos.reliable())
for number in range(2000):
    publisher.publish(str(number))
"""
    process = python("-c", program)
    assert [int(subscriber.recv(PATIENCE).payload) for _ in range(2000)] == list(range(2000))
    assert (process.communicate()[1], process.returncode) == ("", 0)


def test_a_forked_child_cannot_use_or_close_its_parents_client(python, name):
    program = f"""
import flowhub, os, sys
with flowhub.connect() as client, client.subscribe({name!r}) as subscriber:
    publisher = client.publisher({name!r}, flowhub.Qos.reliable())
    if os.fork() == 0:
        try:
            publisher.publish('inherited')
        except flowhub.InvalidError as error:
            print(error)
        flowhub.connect().publisher({name!r} + '/child', flowhub.Qos.reliable())
        sys.exit()
    assert os.wait()[1] == 0
    publisher.publish('parent')
    print(subscriber.recv().payload, client.next_event().kind, client.link().state)
"""
    process = python("-W", "ignore::DeprecationWarning", "-c", program)
    output, errors = process.communicate()
    assert errors == ""
    assert output.endswith("connect again in the child\nb'parent' connected connected\n")


def test_credentials_are_found_and_their_limits_reported(hub, tmp_path, monkeypatch):
    with pytest.raises(flowhub.CredentialError, match="missing"):
        flowhub.connect(tmp_path / "missing")
    monkeypatch.setenv("FLOWHUB_CREDENTIAL", str(hub.enroll("cart-*")))
    with pytest.raises(flowhub.InvalidError, match="HOST:PORT"):
        flowhub.connect(hub="udp://hub")
    with flowhub.connect(name="cart-1", hub=hub.address, timeout=PATIENCE) as client:
        assert client.name == "cart-1"
        with pytest.raises(flowhub.RefusedError, match="cart-1 may not") as caught:
            client.subscribe("/**")
        assert caught.value.code == "forbidden"


def test_a_revoked_robot_stops_before_its_loop_raises(hub):
    client = flowhub.connect(hub.enroll("doomed"), timeout=PATIENCE)
    commands, drives = client.commands("cmd_vel"), []
    hub.run("revoke", "doomed")
    with pytest.raises(flowhub.RefusedError, match="revoked"):
        drives.extend(commands)
    assert drives[-1] == Stop("paused")


def test_a_held_robot_is_told_why_it_stops(hub):
    with flowhub.connect(hub.enroll("parked"), timeout=PATIENCE) as client:
        commands = client.commands("cmd_vel")
        hub.run("hold", "parked")
        assert next(drive for drive in commands if drive != Stop("deadline")) == Stop("held")


def test_each_address_is_diagnosed(hub):
    hubs = f"fe80::1%absent0,{hub.address}"
    missing, good = flowhub.diagnose(hub.credential, hub=hubs, timeout=PATIENCE)
    assert (missing.address, missing.round_trip) == (None, None)
    assert "no interface absent0" in missing.problem
    assert (good.address, good.problem) == (hub.address, None)
    assert good.mtu >= 1500
    assert "round trip" in str(good)
    (again,) = asyncio.run(flowhub.aio.diagnose(hub.credential, timeout=PATIENCE))
    assert again.address == hub.address


def test_a_client_outlives_its_hub(own_hub):
    with own_hub.connect() as client:
        subscriber, commands = client.subscribe("log"), client.commands("cmd_vel")
        publisher = client.publisher("log", Qos.reliable())
        assert client.next_event().hub == own_hub.address
        own_hub.stop()
        assert client.next_event(PATIENCE).kind == "degraded"
        assert commands.recv() == Stop("paused")
        with pytest.raises(ConnectionError, match="no hub answers"):
            flowhub.connect(own_hub.credential, timeout=0.05)
        own_hub.start(own_hub.address)
        client.wait_connected(PATIENCE)
        publisher.wait_subscribed(PATIENCE)
        publisher.publish(b"back")
        message = subscriber.recv(PATIENCE)
        assert message.payload == b"back"


def test_closing_reports_what_did_not_reach_the_hub(own_hub):
    client = own_hub.connect()
    publisher = client.publisher("log", Qos.reliable())
    own_hub.freeze()
    publisher.publish(b"lost")
    with pytest.raises(flowhub.Error, match="hub"):
        client.close()
    client.close()


def test_a_client_replaces_its_key_in_its_file(hub):
    path = hub.enroll("rotating")
    before = path.read_text()
    with flowhub.connect(path, timeout=PATIENCE) as client:
        client.replace_key()
    assert path.read_text() != before
    flowhub.connect(path, timeout=PATIENCE).close()
