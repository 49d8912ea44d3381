"""Waits for a native call to be ready, in a thread or in an asyncio task."""

import asyncio
import itertools
import math
import os
import select
import time
import weakref
from collections.abc import Callable
from typing import TypeAlias, TypeVar

from . import _native
from ._errors import InvalidError, TimedOutError

T = TypeVar("T")
Poll: TypeAlias = Callable[[_native.Waker], T | None]

# poll(2) takes no longer timeout than about 24 days.
_LONGEST_SLEEP = 86400.0
# A task that always finds a message lets the others run after this many.
_CALLS_PER_TURN = 64


def seconds(timeout: float | None) -> float:
    """None is for ever. A time that has passed is zero, as it is for asyncio."""
    if timeout is None:
        return math.inf
    if math.isnan(timeout):
        raise InvalidError("the timeout is not a number")
    return max(timeout, 0.0)


def _give_up(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + seconds(timeout)


class _Sleeper:
    """Serves one waiting call at a time, so a signal handler may wait within another wait."""

    def __init__(self) -> None:
        self._event_fd = _native.EventFd()
        self._poller = select.poll()
        self._poller.register(self._event_fd, select.POLLIN)
        self.waker = self._event_fd.waker(0)

    def sleep(self, duration: float) -> None:
        if self._poller.poll(min(duration, _LONGEST_SLEEP) * 1000):
            self._event_fd.take()


_idle_sleepers: list[_Sleeper] = []


def wait(poll: Poll[T], timeout: float | None = None) -> T:
    try:
        sleeper = _idle_sleepers.pop()
    except IndexError:
        sleeper = _Sleeper()
    try:
        give_up = _give_up(timeout)
        while (result := poll(sleeper.waker)) is None:
            left = give_up - time.monotonic()
            if left <= 0:
                raise TimedOutError("timed out")
            sleeper.sleep(left)
        return result
    finally:
        _idle_sleepers.append(sleeper)


def finish(pending: "_native.Pending[T]", timeout: float | None = None) -> T:
    try:
        return wait(pending.poll, timeout)
    finally:
        pending.cancel()


class _Switchboard:
    """One descriptor for each event loop, however many tasks wait."""

    def __init__(self) -> None:
        self.event_fd = _native.EventFd()
        self.tokens = itertools.count()
        self.waiting: dict[int, set[asyncio.Future[None]]] = {}

    def wake_tasks(self) -> None:
        for token in self.event_fd.take():
            for future in self.waiting.pop(token, ()):
                _resolve(future)


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


_switchboards: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Switchboard]
_switchboards = weakref.WeakKeyDictionary()


class Gate:
    """Where the tasks of the running loop wait on one native object.

    A future only says when to try again. The task itself takes the message, so none is lost to
    cancellation, and none grows stale while the loop is busy with something else.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        board = _switchboards.get(self._loop)
        if board is None:
            board = _switchboards[self._loop] = _Switchboard()
            self._loop.add_reader(board.event_fd.fileno(), board.wake_tasks)
        self._waiting = board.waiting
        self._token = next(board.tokens)
        self._waker = board.event_fd.waker(self._token)
        self._calls = 0

    def is_turn_over(self) -> bool:
        self._calls = (self._calls + 1) % _CALLS_PER_TURN
        return not self._calls

    async def wait(self, poll: Poll[T], timeout: float | None = None) -> T:
        give_up = _give_up(timeout)
        if self.is_turn_over():
            await asyncio.sleep(0)
        while (result := poll(self._waker)) is None:
            await self._sleep(give_up - time.monotonic())
        return result

    async def finish(self, pending: "_native.Pending[T]", timeout: float | None = None) -> T:
        """Gives no turn away first, so that a TTL counts from the caller's call."""
        try:
            give_up = _give_up(timeout)
            while (result := pending.poll(self._waker)) is None:
                await self._sleep(give_up - time.monotonic())
            return result
        finally:
            pending.cancel()

    async def _sleep(self, duration: float) -> None:
        if duration <= 0:
            raise TimedOutError("timed out")
        if asyncio.get_running_loop() is not self._loop:
            raise RuntimeError("this flowhub object belongs to another event loop")
        future = self._loop.create_future()
        futures = self._waiting.setdefault(self._token, set())
        futures.add(future)
        alarm = self._loop.call_later(duration, _resolve, future) if duration < math.inf else None
        try:
            await future
        finally:
            self._calls = 0
            if alarm:
                alarm.cancel()
            futures.discard(future)
            if not futures and self._waiting.get(self._token) is futures:
                del self._waiting[self._token]


def _after_fork() -> None:
    _native.note_fork()
    # Their descriptors are shared with the parent, whose wake-ups the child would take.
    _idle_sleepers.clear()


os.register_at_fork(after_in_child=_after_fork)
