import asyncio
import uuid
from datetime import datetime, timedelta, timezone

import pytest
from conftest import PATIENCE

import flowhub
import flowhub.aio


def store(client, name, payloads, **options):
    with client.publisher(name, flowhub.Qos.stored(), **options) as publisher:
        publisher.publish_many(payloads)
        publisher.flush(PATIENCE)


def test_a_message_that_was_not_finished_comes_again(client, name, tmp_path):
    store(client, name, ["a", "b", "c"], outbox=tmp_path)
    durable = uuid.uuid4().hex
    with client.subscribe(name, durable=durable) as first:
        taken = [first.recv(PATIENCE), first.recv(PATIENCE)]
        first.flush(PATIENCE)
    with client.subscribe(name, durable=durable, acknowledge_manually=True) as second:
        repeat, last = second.recv(PATIENCE), second.recv(PATIENCE)
        assert (repeat.payload, repeat.position) == (b"b", taken[1].position)
        second.acknowledge(repeat.position)
        second.flush(PATIENCE)
    with client.subscribe(name, durable=durable) as third:
        assert third.recv(PATIENCE).position == last.position


def test_history_is_read_from_a_time(client, name):
    store(client, name, ["old"])
    between = datetime.now(timezone.utc)
    store(client, name, ["new"])
    for since, first in [("start", b"old"), (timedelta(hours=1), b"old"), (between, b"new")]:
        with client.subscribe(name, since=since) as subscriber:
            assert subscriber.recv(PATIENCE).payload == first
    with pytest.raises(flowhub.InvalidError, match="datetime"):
        client.subscribe(name, since="yesterday")


def test_asyncio_acknowledges_and_flushes(hub, client, name):
    store(client, name, ["a", "b"])
    durable = uuid.uuid4().hex

    async def take_one():
        async with await flowhub.aio.connect(hub.credential, timeout=PATIENCE) as own:
            subscriber = await own.subscribe(name, durable=durable)
            message = await subscriber.recv(PATIENCE)
            subscriber.acknowledge()
            await subscriber.flush(PATIENCE)
            return message.payload

    assert [asyncio.run(take_one()), asyncio.run(take_one())] == [b"a", b"b"]
