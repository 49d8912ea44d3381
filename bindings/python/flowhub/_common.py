"""What the blocking and asyncio interfaces share: every call that does not wait."""

from __future__ import annotations

import functools
import json
import logging
import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias, TypedDict, TypeVar

from . import _native, _waiting
from ._errors import ClosedError, Error, InvalidError, OperationError, RefusedError, TimedOutError
from ._native import Message
from ._types import (
    CallerState,
    FlowClass,
    Ledger,
    Link,
    Minimum,
    PublisherStatus,
    Reliability,
    Stop,
)

if TYPE_CHECKING:
    from typing_extensions import Buffer, Self

Payload: TypeAlias = "Buffer | str"
Path: TypeAlias = str | os.PathLike[str]
Since: TypeAlias = Literal["start", "now"] | datetime | timedelta
T = TypeVar("T")
Native = TypeVar(
    "Native",
    bound=_native.Call
    | _native.Publisher
    | _native.Subscriber
    | _native.CommandReceiver
    | _native.Service,
)

_log = logging.getLogger("flowhub")


def encode_body(value: object) -> Payload:
    """Parameters or a result cross as JSON text in a `str`, or as bytes."""
    if isinstance(value, bytes | bytearray | memoryview):
        return value
    try:
        text = json.dumps(value, allow_nan=False)
    except ValueError as error:
        raise InvalidError(str(error)) from None
    json.loads(text, parse_int=_check_integer)
    return text


def decode_body(body: str | bytes) -> Any:
    return json.loads(body) if isinstance(body, str) else body


def _check_integer(digits: str) -> None:
    if not -(2**63) <= int(digits) < 2**64:
        raise InvalidError(f"{digits} would be rounded, as it is over 64 bits; send it as text")


def _take_now(poll: _waiting.Poll[T]) -> T | None:
    try:
        return _waiting.wait(poll, 0)
    except TimedOutError:
        return None


def _close_forgotten(native: _native.Client) -> None:
    try:
        _waiting.finish(native.close())
    except Error as error:
        _log.warning("a client was left open, and its last messages may be lost: %s", error)
    finally:
        native.abort()


class ClientBase:
    def __init__(self, credential: Path | None, hub: str | None, name: str | None) -> None:
        self._native = _native.Client(credential, hub, name)
        # Also runs when Python exits, so a script's last messages still reach the hub.
        self._finalizer = weakref.finalize(self, _close_forgotten, self._native)

    @property
    def name(self) -> str:
        """The name under which relative flow names lie."""
        return self._native.name()

    def link(self) -> Link | None:
        """The connection's state and round trip, or None between connections."""
        return self._native.link()

    def ledger(self) -> Ledger:
        """What has become of this client's messages."""
        return self._native.ledger()

    def _abort(self) -> None:
        self._finalizer.detach()
        self._native.abort()

    @contextmanager
    def _closing(self, pending_error: object) -> Iterator[None]:
        """A failure to close must not hide the exception that ended a `with` block."""
        try:
            yield
        except Error as error:
            if pending_error is None:
                raise
            _log.warning("the last messages may be lost: %s", error)


class Part(Generic[Native]):
    """Something that a client opened. It keeps the client open, and closes when collected."""

    def __init__(self, client: ClientBase, native: Native) -> None:
        self._native: Native = native
        self._client = client

    def close(self) -> None:
        """Closes it without waiting, and ends the calls and loops that wait on it."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class PublisherBase(Part[_native.Publisher]):
    def try_publish(self, payload: Payload) -> bool:
        """Never waits: where `publish` would, this gives False and has published nothing."""
        return self._native.try_publish(payload)

    def try_publish_many(self, payloads: Iterable[Payload]) -> int:
        """Never waits. It publishes as many from the front as the flow takes, and says how many."""
        return self._native.try_publish_many(payloads)

    def status(self) -> PublisherStatus:
        """The flow's state and grant, and whether anyone is subscribed."""
        return self._native.status()


class SubscriberBase(Part[_native.Subscriber]):
    def try_recv(self) -> Message | None:
        """The next message, if one is there now."""
        return _take_now(self._native.poll_message)

    def acknowledge(self, position: int | None = None) -> None:
        """Tells a named subscription or a group that the program has finished with all it has had.

        With a message's `position`, a named subscription is told so only up to that message.
        """
        self._native.acknowledge(position)

    def _poll_many(self, most: int) -> _waiting.Poll[list[Message]]:
        if most < 1:
            raise InvalidError("most must be at least 1")
        return functools.partial(self._native.poll_many, most)


class CommandReceiverBase(Part[_native.CommandReceiver]):
    _logged_refusal: str | None = None

    def try_recv(self) -> Message | Stop | None:
        """For a control loop with its own tick. None means that the last answer still holds."""
        return _take_now(self._native.poll)

    def check(self) -> None:
        """Raises if commands cannot come: the credential is revoked, or the flow was refused."""
        self._native.check()

    def _is_over(self, last: Message | Stop) -> bool:
        """Only a Stop can be the last item of a loop, so the machine is never left moving."""
        try:
            if not isinstance(last, Stop):
                return False
            # The next flow of this name may suit, so one that was refused does not end the loop.
            refusal = self._native.passing_refusal()
            if refusal is None:
                self.check()
            elif refusal != self._logged_refusal:
                _log.warning("no commands can come: %s", refusal)
            self._logged_refusal = refusal
        except ClosedError:
            return True
        return False


class Request:
    """A call that had not expired when it was taken. One that is never answered fails."""

    def __init__(self, client: ClientBase, native: _native.Request) -> None:
        self._native = native
        self._client = client
        self.operation: str = native.operation
        self.caller: str = native.caller
        self.params: Any = decode_body(native.params)

    def time_left(self) -> float:
        """For how many more seconds the caller waits: 0 once the call is known to have ended."""
        return self._native.time_left()

    def caller_state(self) -> CallerState:
        """Whether the caller still waits, is away for now, or has given the call up."""
        return self._native.caller_state()

    def wait_ended(self, timeout: float | None = None) -> bool:
        """Waits until no reply can reach the caller any more. False if `timeout` comes first."""
        try:
            _waiting.wait(self._native.poll_ended, timeout)
        except TimedOutError:
            return False
        return True

    async def ended(self) -> CallerState:
        """For asyncio: waits until no reply can reach the caller any more, and says why."""
        return await _waiting.Gate().wait(self._native.poll_ended)

    def progress(self, progress: object) -> None:
        """Sends the caller up to 3 KiB of JSON. Once the call has ended, it raises like `reply`."""
        if not self._native.progress(encode_body(progress)):
            raise InvalidError("this request has been answered already")

    def reply(self, result: object = None) -> None:
        """Answers with bytes, or with anything that `json.dumps` takes.

        Raises TimedOutError if the time is up, and RefusedError if the call has ended otherwise.
        """
        if not self._native.reply(encode_body(result)):
            raise InvalidError("this request has been answered already")

    def fail(self, why: str) -> None:
        """Answers with an error, which the caller gets as an OperationError."""
        if not self._native.fail(why):
            raise InvalidError("this request has been answered already")

    def __repr__(self) -> str:
        return f"<Request for {self.operation} from {self.caller}>"

    def _reply_if_awaited(self, result: object) -> None:
        """A caller that has gone is no fault of the handler's."""
        body = encode_body(result)
        try:
            self._native.reply(body)
        except (TimedOutError, RefusedError) as error:
            _log.warning("%s", error)

    @contextmanager
    def _handling(self) -> Iterator[None]:
        """One failed call must not end the service."""
        try:
            yield
        except OperationError as error:
            self._native.fail(str(error))
        except Exception as error:  # noqa: BLE001 - it is logged, and the caller is told
            # `progress` raises once the call has ended, which is how many handlers stop.
            if not isinstance(error, TimedOutError | RefusedError) or self.time_left():
                _log.exception("the handler of %s failed", self.operation)
            self._native.fail(f"{type(error).__name__}: {error}")
        finally:
            self._native.fail(f"the handler of {self.operation} was interrupted")


class CallBase(Part[_native.Call]):
    _is_over = False
    _result: Any = None
    _error: Error | None = None

    def cancel(self) -> None:
        """Tells the handler, which may finish all the same. Closing the call does so too."""
        self.close()

    def _poll(self, waker: _native.Waker) -> list[Any] | None:
        """The next report in a list, which is empty once the call is over."""
        if self._is_over:
            return []
        try:
            update = self._native.poll(waker)
        except Error as error:
            self._is_over, self._error = True, error
            return []
        if update is None:
            return None
        self._is_over, body = update[0], decode_body(update[1])
        if not self._is_over:
            return [body]
        self._result = body
        return []

    def _poll_end(self, waker: _native.Waker) -> list[Any] | None:
        while reports := self._poll(waker):
            pass
        return reports

    def _outcome(self) -> Any:
        if self._error is not None:
            raise self._error
        return self._result


class ServiceBase(Part[_native.Service]):
    def try_recv(self) -> Request | None:
        """The next request, if one is there now."""
        return _take_now(self._poll)

    def _poll(self, waker: _native.Waker) -> Request | None:
        request = self._native.poll(waker)
        return None if request is None else Request(self._client, request)


class SubscribeOptions(TypedDict, total=False):
    """How to receive flows. Whatever is left out is inherited from each publisher."""

    max_rate: float | None
    ttl: float | None
    reliability: Reliability | None
    flow_class: FlowClass | None
    schema: str | None
    must_exist: bool
    minimum: Minimum | None
    durable: str | None
    since: Since | None
    acknowledge_manually: bool
    group: str | None
