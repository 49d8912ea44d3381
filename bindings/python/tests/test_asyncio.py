import asyncio
import functools
import gc
import os
import time

import pytest
from conftest import PATIENCE

import flowhub
from flowhub import Qos, Stop


@pytest.fixture
def run(hub):
    """Runs `test(client)` in a new event loop."""

    async def main(test):
        async with flowhub.aio.connect(hub.credential, timeout=PATIENCE) as client:
            await test(client)

    return lambda test: asyncio.run(main(test))


def test_a_flood_arrives_in_order_and_starves_no_task(run, name):
    @run
    async def _(client):
        subscriber = await client.subscribe(name)
        publisher = await client.publisher(name, Qos.reliable())
        loop, count = asyncio.get_running_loop(), 500
        for number in range(count):
            if number == 0:
                others = loop.create_task(asyncio.sleep(0))
            await publisher.publish(str(number))
        assert others.done()
        await publisher.flush(PATIENCE)
        while client.ledger().received < count:
            await client.call("/hub/stats", timeout=PATIENCE)
        others = loop.create_task(asyncio.sleep(0))
        received = [int((await subscriber.recv()).payload) for _ in range(count)]
        assert received == list(range(count))
        assert others.done()


def test_publishing_waits_for_a_slow_subscriber(run, name):
    @run
    async def _(client):
        subscriber = await client.subscribe(name)
        publisher = await client.publisher(name, Qos.reliable())
        await publisher.wait_subscribed(PATIENCE)
        count = 0
        while publisher.try_publish(bytes(100_000)):
            count += 1
        last = asyncio.gather(*(publisher.publish(bytes(100_000)) for _ in range(80)))
        for _ in range(count + 80):
            assert (await subscriber.recv(PATIENCE)).gaps == []
        await last


def test_cancelling_a_receive_that_was_woken_loses_nothing(run, name):
    @run
    async def _(client):
        subscriber = await client.subscribe(name)
        publisher = await client.publisher(name, Qos.reliable())
        messages = aiter(subscriber)
        for turns in range(4):
            task = asyncio.ensure_future(anext(messages))
            await asyncio.sleep(0)
            await publisher.publish(str(turns))
            time.sleep(0.02)  # noqa: ASYNC251 - the message arrives while the loop is busy
            for _ in range(turns):
                await asyncio.sleep(0)
            message = await anext(messages) if task.cancel() else task.result()
            assert int(message.payload) == turns
        with pytest.raises(flowhub.TimedOutError):
            await subscriber.recv(0.01)


def test_a_command_that_expires_while_the_loop_is_busy_is_not_given(run, name):
    @run
    async def _(client):
        commands = await client.commands(name)
        publisher = await client.publisher(name, Qos.command())
        await publisher.wait_subscribed(PATIENCE)
        await commands.recv()
        waiting = asyncio.create_task(commands.recv())
        await asyncio.sleep(0)
        await publisher.publish(b"go")
        time.sleep(0.3)  # noqa: ASYNC251 - longer than the TTL
        assert await waiting == Stop("deadline")
        assert client.ledger().delivered == 0
        commands.close()
        assert [drive async for drive in commands] == [Stop("closed")]


def test_many_calls_and_handlers_run_at_once(run, name):
    @run
    async def _(client):
        arrived, all_here = [], asyncio.Event()

        async def double(request):
            arrived.append(request)
            if len(arrived) == 200:
                all_here.set()
            await all_here.wait()
            return request.params * 2

        async with await client.serve(name) as service:
            servers = asyncio.gather(*(service.run(double) for _ in range(200)))
            call = functools.partial(client.call, name, timeout=PATIENCE)
            assert await asyncio.gather(*map(call, range(200))) == list(range(0, 400, 2))
        await servers


def test_closing_the_client_ends_every_loop(run, name):
    async def drain(iterator):
        return [item async for item in iterator]

    @run
    async def _(client):
        sources = [client.events(), await client.subscribe(name), await client.serve(name)]
        loops = asyncio.gather(*map(drain, sources))
        await asyncio.sleep(0)
        await client.close()
        events, messages, requests = await loops
        assert [event.kind for event in events[:1]] == ["connected"]
        assert messages == requests == []


def test_a_finished_loop_leaves_no_descriptor(run):
    def eventfds():
        gc.collect()
        with os.scandir("/proc/self/fd") as entries:
            return sum("eventfd" in os.path.realpath(entry) for entry in entries)

    before = eventfds()
    for _ in range(30):
        run(lambda client: client.next_event(PATIENCE))
    # The threads of the last few clients may still be ending.
    assert eventfds() < before + 30


def test_an_object_refuses_another_loop(hub):
    async def connect():
        return await flowhub.aio.connect(hub.credential, timeout=PATIENCE)

    client = asyncio.run(connect())
    asyncio.run(client.next_event())
    with pytest.raises(RuntimeError, match="another event loop"):
        asyncio.run(client.next_event())
