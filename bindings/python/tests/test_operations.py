import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import PATIENCE

import flowhub


@pytest.fixture
def call(client, name):
    with ThreadPoolExecutor() as pool:
        yield lambda params=None: pool.submit(client.call, name, params, timeout=PATIENCE)


def test_json_crosses_both_ways_unchanged(client, name, call):
    params = {"text": "ü\0\U0001f916", "numbers": [2**64 - 1, -(2**63), 0.1, 1.0], "no": None}
    floats = random.Random(1)
    params["floats"] = [floats.uniform(-1, 1) for _ in range(200)]
    with client.serve(name) as service:
        result = call(params)
        request = service.recv(PATIENCE)
        assert (request.operation, request.caller) == (name, client.name)
        assert 0 < request.time_left() <= PATIENCE
        request.reply(request.params)
        assert result.result() == params
        with pytest.raises(flowhub.InvalidError, match="answered already"):
            request.fail("too late")
        assert service.try_recv() is None


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
@pytest.mark.parametrize("size", [0, 500_000])
def test_bytes_cross_both_ways_and_mix_with_json(client, name, call, kind, size):
    data = random.Random(1).randbytes(size)
    with client.serve(name) as service:
        for params, result in [(kind(data), "text"), ("text", kind(data))]:
            outcome = call(params)
            request = service.recv(PATIENCE)
            assert request.params == params
            assert type(request.params) in (bytes, str)
            request.reply(result)
            assert outcome.result() == result


def test_a_reply_after_the_call_has_ended_raises(client, name):
    with client.serve(name) as service, ThreadPoolExecutor() as pool:
        result = pool.submit(client.call, name, timeout=1)
        request = service.recv(PATIENCE)
        assert isinstance(result.exception(), flowhub.TimedOutError)
        assert request.time_left() == 0
        with pytest.raises(flowhub.TimedOutError, match="is up"):
            request.reply()


def test_a_request_that_is_failed_or_forgotten_fails_its_call(client, name, call):
    service = client.serve(name)
    for answer, text in [(lambda request: request.fail("jammed"), "jammed"), (id, "no reply")]:
        result = call()
        answer(service.recv(PATIENCE))
        with pytest.raises(flowhub.OperationError, match=text):
            result.result()


def test_a_handler_that_raises_does_not_end_its_service(client, name, call, caplog):
    def divide(request):
        if request.params is None:
            raise flowhub.OperationError("give a number")
        return {1} if request.params == "set" else 1 / request.params

    with client.serve(name) as service:
        server = threading.Thread(target=service.run, args=[divide])
        server.start()
        for params, text in [(None, "give a number"), (0, "ZeroDivision"), ("set", "JSON")]:
            with pytest.raises(flowhub.OperationError, match=text):
                call(params).result()
        assert call(4).result() == 0.25
    server.join()
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError, TypeError]


def test_a_call_that_timed_out_is_never_started(client, name):
    with pytest.raises(flowhub.RefusedError) as caught:
        client.call(name, timeout=PATIENCE)
    assert caught.value.code == "no_such_operation"
    service = client.serve(name)
    with pytest.raises(TimeoutError, match="in time"):
        client.call(name, timeout=0.05)
    assert service.try_recv() is None


def test_a_call_gives_its_progress_and_then_its_result(client, name):
    with client.serve(name) as service, client.start_call(name, timeout=PATIENCE) as call:
        request = service.recv(PATIENCE)
        with pytest.raises(flowhub.TimedOutError):
            call.result(0.01)
        for report in [None, {"left": 2}]:
            request.progress(report)
        with pytest.raises(flowhub.TooLargeError):
            request.progress("x" * 4000)
        request.reply(b"there")
        assert list(call) == [None, {"left": 2}]
        assert call.result() == call.result() == b"there"


def test_a_handler_learns_that_its_call_is_cancelled(client, name):
    with client.serve(name) as service:
        call = client.start_call(name, timeout=10 * PATIENCE)
        request = service.recv(PATIENCE)
        assert (request.wait_ended(0.01), request.caller_state()) == (False, "waiting")
        call.cancel()
        assert (request.wait_ended(PATIENCE), request.caller_state()) == (True, "cancelled")
        with pytest.raises(flowhub.RefusedError):
            request.progress(1)
        with pytest.raises(flowhub.ClosedError):
            call.result()


def test_shared_servers_each_get_a_call_and_a_standby_gets_none(hub, name):
    def connect():
        return flowhub.aio.connect(hub.credential, timeout=PATIENCE)

    async def scenario():
        async with connect() as a, connect() as b:
            async with connect() as c:
                standby = await c.serve(name, mode="standby")
                shared = [await client.serve(name, mode="shared") for client in (a, b)]
                calls = [c.start_call(name, n, timeout=PATIENCE) for n in range(2)]
                requests = [await service.recv(PATIENCE) for service in shared]
                assert standby.try_recv() is None
                first, second = sorted(requests, key=lambda request: request.params)
                first.progress("half")
                first.reply("all")
                assert [report async for report in calls[0]] == ["half"]
                assert await calls[0].result() == "all"
            assert await second.ended() == "gone"

    asyncio.run(scenario())
