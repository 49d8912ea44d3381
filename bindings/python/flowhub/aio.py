"""The asyncio interface: the calls of `flowhub`, awaited. Objects belong to their event loop."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from . import _blocking, _common
from ._common import Native, Path, Payload, Request, SubscribeOptions
from ._errors import ClosedError
from ._native import Message
from ._types import Codec, Diagnosis, Event, FlowEvent, Minimum, Qos, Schema, ServeMode, Stop
from ._waiting import Gate, Poll, seconds

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from . import _native

__all__ = [
    "Call",
    "Client",
    "CommandReceiver",
    "Publisher",
    "Service",
    "Subscriber",
    "connect",
    "diagnose",
    "start",
]

T = TypeVar("T")


def connect(
    credential: Path | None = None,
    *,
    hub: str | None = None,
    name: str | None = None,
    timeout: float | None = 5.0,
) -> _Connecting:
    """As `flowhub.connect`. Use it with `await` or with `async with`."""
    return _Connecting(start(credential, hub=hub, name=name), timeout)


def start(
    credential: Path | None = None, *, hub: str | None = None, name: str | None = None
) -> Client:
    """As `flowhub.start`: it does not wait for a hub. It needs a running event loop."""
    return Client(credential, hub, name)


async def diagnose(
    credential: Path | None = None,
    *,
    hub: str | None = None,
    name: str | None = None,
    timeout: float = 4.0,
) -> list[Diagnosis]:
    """As `flowhub.diagnose`, on a thread of the event loop's executor."""
    return await asyncio.to_thread(
        _blocking.diagnose, credential, hub=hub, name=name, timeout=timeout
    )


class _Connecting:
    def __init__(self, client: Client, timeout: float | None) -> None:
        self._client = client
        self._timeout = timeout

    def __await__(self) -> Generator[Any, None, Client]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Client:
        try:
            await self._client.wait_connected(self._timeout)
        except BaseException:
            self._client._abort()
            raise
        return self._client

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        await self._client.__aexit__(kind, error, traceback)


class _UntilClosed(Generic[T]):
    """Unlike an async generator, it goes on after a cancelled step."""

    def __init__(self, owner: Client | _Part[Any], poll: Poll[T]) -> None:
        self._owner = owner
        self._poll = poll

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        try:
            return await self._owner._gate.wait(self._poll)
        except ClosedError:
            raise StopAsyncIteration from None


class Client(_common.ClientBase):
    """A connection that restores itself. Its calls are those of `flowhub.Client`."""

    def __init__(self, credential: Path | None, hub: str | None, name: str | None) -> None:
        self._gate = Gate()
        super().__init__(credential, hub, name)

    async def replace_key(self) -> None:
        """Puts a new key in the credential file, and has the hub retire the old one."""
        await self._gate.finish(self._native.replace_key())

    async def wait_connected(self, timeout: float | None = None) -> None:
        await self._gate.finish(self._native.wait_connected(seconds(timeout)))

    async def publisher(
        self,
        name: str,
        qos: Qos,
        *,
        codec: Codec = "binary",
        schema: Schema | None = None,
        take: bool = False,
        minimum: Minimum | None = None,
        outbox: Path | None = None,
    ) -> Publisher:
        pending = self._native.publisher(name, qos, codec, schema, take, minimum, outbox)
        return Publisher(self, await self._finish(pending))

    async def subscribe(self, pattern: str, **options: Unpack[SubscribeOptions]) -> Subscriber:
        return Subscriber(self, await self._finish(self._native.subscribe(pattern, **options)))

    async def commands(self, name: str) -> CommandReceiver:
        return CommandReceiver(self, await self._finish(self._native.commands(name)))

    async def serve(self, operation: str, *, mode: ServeMode = "sole") -> Service:
        return Service(self, await self._finish(self._native.serve(operation, mode)))

    async def call(self, operation: str, params: object = None, *, timeout: float = 5.0) -> Any:
        """A call that is cancelled may still run."""
        pending = self._native.call(operation, _common.encode_body(params), seconds(timeout))
        return _common.decode_body(await self._finish(pending))

    def start_call(self, operation: str, params: object = None, *, timeout: float = 5.0) -> Call:
        body = _common.encode_body(params)
        return Call(self, self._native.start_call(operation, body, seconds(timeout)))

    async def next_event(self, timeout: float | None = None) -> Event:
        return await self._gate.wait(self._native.poll_event, timeout)

    def events(self) -> AsyncIterator[Event]:
        return _UntilClosed(self, self._native.poll_event)

    async def close(self) -> None:
        try:
            if self._finalizer.alive:
                await self._gate.finish(self._native.close())
        finally:
            self._abort()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        with self._closing(error):
            await self.close()

    async def _finish(self, pending: _native.Pending[T]) -> T:
        # With a gate each, one reply does not wake a thousand other calls.
        return await Gate().finish(pending)


class _Part(_common.Part[Native]):
    def __init__(self, client: Client, native: Native) -> None:
        super().__init__(client, native)
        self._gate = Gate()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()


class Publisher(_Part["_native.Publisher"], _common.PublisherBase):
    """The sending end of one flow. Its calls are those of `flowhub.Publisher`."""

    async def publish(self, payload: Payload, timeout: float | None = None) -> None:
        """After a TimedOutError the message has not been published; if cancelled, it may be."""
        if not self._native.try_publish(payload):
            await self._gate.finish(self._native.publish(payload), timeout)
        elif self._gate.is_turn_over():
            # Only now, so that the TTL counts from the call however long other tasks take.
            await asyncio.sleep(0)

    async def publish_many(self, payloads: Iterable[Payload]) -> None:
        """If it is cancelled, the first few may have been published."""
        await self._gate.finish(self._native.publish_many(payloads))
        await asyncio.sleep(0)

    async def flush(self, timeout: float | None = None) -> None:
        await self._gate.finish(self._native.flush(seconds(timeout)))

    async def wait_delivered(self, timeout: float | None = None) -> None:
        await self._gate.finish(self._native.wait_delivered(seconds(timeout)))

    async def wait_subscribed(self, timeout: float | None = None) -> None:
        await self._gate.finish(self._native.wait_subscribed(seconds(timeout)))


class Subscriber(_Part["_native.Subscriber"], _common.SubscriberBase):
    """Gets the messages of each matching flow. Its calls are those of `flowhub.Subscriber`."""

    async def recv(self, timeout: float | None = None) -> Message:
        """Nothing is lost if it is cancelled."""
        return await self._gate.wait(self._native.poll_message, timeout)

    async def recv_many(self, most: int = 1024, timeout: float | None = None) -> list[Message]:
        """Nothing is lost if it is cancelled."""
        await asyncio.sleep(0)
        return await self._gate.wait(self._poll_many(most), timeout)

    async def flush(self, timeout: float | None = None) -> None:
        await self._gate.finish(self._native.flush(seconds(timeout)))

    async def next_event(self, timeout: float | None = None) -> FlowEvent:
        return await self._gate.wait(self._native.poll_event, timeout)

    def events(self) -> AsyncIterator[FlowEvent]:
        return _UntilClosed(self, self._native.poll_event)

    def __aiter__(self) -> AsyncIterator[Message]:
        return _UntilClosed(self, self._native.poll_message)


class CommandReceiver(_Part["_native.CommandReceiver"], _common.CommandReceiverBase):
    """Gets the commands of one flow. Its calls are those of `flowhub.CommandReceiver`."""

    async def recv(self) -> Message | Stop:
        return await self._gate.wait(self._native.poll)

    async def __aiter__(self) -> AsyncIterator[Message | Stop]:
        while True:
            yield (drive := await self.recv())
            if self._is_over(drive):
                return


class Call(_Part["_native.Call"], _common.CallBase):
    """A call that is under way. Its calls are those of `flowhub.Call`."""

    async def result(self, timeout: float | None = None) -> Any:
        await self._gate.wait(self._poll_end, timeout)
        return self._outcome()

    async def __aiter__(self) -> AsyncIterator[Any]:
        while reports := await self._gate.wait(self._poll):
            yield reports[0]


class Service(_Part["_native.Service"], _common.ServiceBase):
    """Receives the calls of one Operation. Its calls are those of `flowhub.Service`."""

    async def recv(self, timeout: float | None = None) -> Request:
        return await self._gate.wait(self._poll, timeout)

    async def run(self, handler: Callable[[Request], object]) -> None:
        """Handles one request at a time. Run it in several tasks to handle several."""
        async for request in self:
            with request._handling():
                result = handler(request)
                if inspect.isawaitable(result):
                    result = await result
                request._reply_if_awaited(result)

    def __aiter__(self) -> AsyncIterator[Request]:
        return _UntilClosed(self, self._poll)
