"""The blocking interface. Any thread may use any object, and waiting releases the GIL."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from . import _common, _native
from ._common import Path, Payload, Request, SubscribeOptions
from ._errors import ClosedError
from ._native import Message
from ._types import Codec, Diagnosis, Event, FlowEvent, Minimum, Qos, Schema, ServeMode, Stop
from ._waiting import Poll, finish, seconds, wait

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

T = TypeVar("T")


def connect(
    credential: Path | None = None,
    *,
    hub: str | None = None,
    name: str | None = None,
    timeout: float | None = 5.0,
) -> Client:
    """Starts a client, as `start` does, and waits until a hub has accepted it."""
    client = start(credential, hub=hub, name=name)
    try:
        client.wait_connected(timeout)
    except BaseException:
        client._abort()
        raise
    return client


def start(
    credential: Path | None = None, *, hub: str | None = None, name: str | None = None
) -> Client:
    """Returns at once and connects whenever a hub is there, as a robot should when it boots.

    `credential` is a file from `flowhub enroll`; by default FLOWHUB_CREDENTIAL, else the local
    operator's. `hub` replaces its addresses, and `name` picks a name that its pattern allows.
    """
    return Client(credential, hub, name)


def diagnose(
    credential: Path | None = None,
    *,
    hub: str | None = None,
    name: str | None = None,
    timeout: float = 4.0,
) -> list[Diagnosis]:
    """Tries each of the hub's addresses by itself, as `flowhub ping --verbose` does.

    Each lookup and each connection may take `timeout`. Ctrl-C takes effect once it has returned.
    """
    return _native.diagnose(credential, hub, name, seconds(timeout))


def _until_closed(owner: object, poll: Poll[T]) -> Iterator[T]:
    """Holds `owner`, which would close if it were collected."""
    with suppress(ClosedError):
        while True:
            yield wait(poll)


class Client(_common.ClientBase):
    """A connection that restores itself, with its flows and services, whenever it is lost."""

    def replace_key(self) -> None:
        """Puts a new key in the credential file, and has the hub retire the old one."""
        finish(self._native.replace_key())

    def wait_connected(self, timeout: float | None = None) -> None:
        """Raises UnreachableError if no hub has answered in time."""
        finish(self._native.wait_connected(seconds(timeout)))

    def publisher(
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
        """Opens a flow. `take` displaces whoever holds the name, and the hub logs it."""
        pending = self._native.publisher(name, qos, codec, schema, take, minimum, outbox)
        return Publisher(self, finish(pending))

    def subscribe(self, pattern: str, **options: Unpack[SubscribeOptions]) -> Subscriber:
        """Subscribes to a name, or to a pattern in which `*` is one segment and `**` any number."""
        return Subscriber(self, finish(self._native.subscribe(pattern, **options)))

    def commands(self, name: str) -> CommandReceiver:
        """Subscribes to one flow, and accepts it only with the command class."""
        return CommandReceiver(self, finish(self._native.commands(name)))

    def serve(self, operation: str, *, mode: ServeMode = "sole") -> Service:
        """Offers an Operation until the service is closed. `mode` allows several servers."""
        return Service(self, finish(self._native.serve(operation, mode)))

    def call(self, operation: str, params: object = None, *, timeout: float = 5.0) -> Any:
        """Calls an Operation. Its handler runs at most once, and never starts after `timeout`."""
        pending = self._native.call(operation, _common.encode_body(params), seconds(timeout))
        return _common.decode_body(finish(pending))

    def start_call(self, operation: str, params: object = None, *, timeout: float = 5.0) -> Call:
        """Makes a call without waiting, so that its progress can be read or it can be cancelled."""
        body = _common.encode_body(params)
        return Call(self, self._native.start_call(operation, body, seconds(timeout)))

    def next_event(self, timeout: float | None = None) -> Event:
        """The next change in the connection."""
        return wait(self._native.poll_event, timeout)

    def events(self) -> Iterator[Event]:
        """Each change in the connection, until the client is closed."""
        return _until_closed(self, self._native.poll_event)

    def close(self) -> None:
        """Gives what was published five seconds to reach the hub, and raises if it did not."""
        try:
            if self._finalizer.alive:
                finish(self._native.close())
        finally:
            self._abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        with self._closing(error):
            self.close()


class Publisher(_common.PublisherBase):
    """The sending end of one flow. It closes after what was published has gone."""

    def publish(self, payload: Payload, timeout: float | None = None) -> None:
        """Publishes bytes, any other buffer, or text as UTF-8.

        Only a reliable flow waits, while its queue is full or its rate is used up. After a
        TimedOutError the message has not been published.
        """
        if not self._native.try_publish(payload):
            finish(self._native.publish(payload), timeout)

    def publish_many(self, payloads: Iterable[Payload]) -> None:
        """As `publish` for each, and much quicker for small ones.

        If one is too large or of the wrong type, none is published.
        """
        finish(self._native.publish_many(payloads))

    def flush(self, timeout: float | None = None) -> None:
        """Waits until all that was published has been sent and, if reliable, the hub has it."""
        finish(self._native.flush(seconds(timeout)))

    def wait_delivered(self, timeout: float | None = None) -> None:
        """Waits until every subscriber has taken all that was published so far."""
        finish(self._native.wait_delivered(seconds(timeout)))

    def wait_subscribed(self, timeout: float | None = None) -> None:
        """Waits until the flow has a subscriber."""
        finish(self._native.wait_subscribed(seconds(timeout)))


class Subscriber(_common.SubscriberBase):
    """Gets the messages of every flow that matches its pattern, now or later."""

    def recv(self, timeout: float | None = None) -> Message:
        """The next message. Gaps in reliable flows come with the message after them."""
        return wait(self._native.poll_message, timeout)

    def recv_many(self, most: int = 1024, timeout: float | None = None) -> list[Message]:
        """Waits for a message, and gives it with those that have come after it.

        A command comes by itself, so that none grows old while the program works through others.
        """
        return wait(self._poll_many(most), timeout)

    def flush(self, timeout: float | None = None) -> None:
        """For a named subscription: waits until the hub's disk has what has been acknowledged."""
        finish(self._native.flush(seconds(timeout)))

    def next_event(self, timeout: float | None = None) -> FlowEvent:
        """The next message or event: a gap, a flow that opens or closes, a missed deadline."""
        return wait(self._native.poll_event, timeout)

    def events(self) -> Iterator[FlowEvent]:
        """Messages and events in the order in which they happened, until it is closed."""
        return _until_closed(self, self._native.poll_event)

    def __iter__(self) -> Iterator[Message]:
        return _until_closed(self, self._native.poll_message)


class CommandReceiver(_common.CommandReceiverBase):
    """Gets the commands of one flow, and says when to stop."""

    def recv(self) -> Message | Stop:
        """A fresh command, or a Stop once a deadline, whatever becomes of the hub."""
        return wait(self._native.poll)

    def __iter__(self) -> Iterator[Message | Stop]:
        while True:
            yield (drive := self.recv())
            if self._is_over(drive):
                return


class Call(_common.CallBase):
    """A call that is under way. Iterating gives its handler's reports of progress."""

    def result(self, timeout: float | None = None) -> Any:
        """Waits for the outcome. If `timeout` comes first, the call is still under way."""
        wait(self._poll_end, timeout)
        return self._outcome()

    def __iter__(self) -> Iterator[Any]:
        while reports := wait(self._poll):
            yield from reports


class Service(_common.ServiceBase):
    """Receives the calls of one Operation."""

    def recv(self, timeout: float | None = None) -> Request:
        """The next request whose caller is still waiting."""
        return wait(self._poll, timeout)

    def run(self, handler: Callable[[Request], object]) -> None:
        """Replies to each request with what `handler` returns, until the service is closed."""
        for request in self:
            with request._handling():
                request._reply_if_awaited(handler(request))

    def __iter__(self) -> Iterator[Request]:
        return _until_closed(self, self._poll)
