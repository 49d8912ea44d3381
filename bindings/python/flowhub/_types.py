"""Plain values. Times are in seconds. The native module fills in fields by position."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, TypeAlias, TypedDict

from . import _native
from ._errors import Error
from ._native import Flow, Message

if TYPE_CHECKING:
    from typing_extensions import Unpack

CallerState: TypeAlias = Literal["waiting", "away", "cancelled", "gone", "timed_out"]
Codec: TypeAlias = Literal["binary", "json"]
FlowClass: TypeAlias = Literal["command", "telemetry", "reliable", "stored"]
Priority: TypeAlias = Literal["urgent", "high", "normal", "low"]
Reliability: TypeAlias = Literal["best_effort", "reliable"]
ServeMode: TypeAlias = Literal["sole", "shared", "standby"]


class QosChanges(TypedDict, total=False):
    ttl: float | None
    max_rate: float | None
    burst: int
    priority: Priority
    deadline: float | None
    max_message_bytes: int
    latched: bool
    lifetime: float | None
    keep_last: int


@dataclass(frozen=True, slots=True)
class Qos:
    """What a publisher asks for and the hub grants, such as `Qos.telemetry(ttl=0.1)`."""

    flow_class: FlowClass
    reliability: Reliability
    ttl: float | None
    max_rate: float | None
    burst: int
    priority: Priority
    deadline: float | None
    max_message_bytes: int
    latched: bool
    lifetime: float | None
    keep_last: int = 1

    @staticmethod
    def command(**changes: Unpack[QosChanges]) -> Qos:
        """Best-effort and urgent, with a TTL of 200 ms and a deadline of 250 ms."""
        return replace(_native.class_defaults("command"), **changes)

    @staticmethod
    def telemetry(**changes: Unpack[QosChanges]) -> Qos:
        """Best-effort, with a TTL of one second."""
        return replace(_native.class_defaults("telemetry"), **changes)

    @staticmethod
    def reliable(**changes: Unpack[QosChanges]) -> Qos:
        """In order and exactly once, or with an explicit gap. No TTL."""
        return replace(_native.class_defaults("reliable"), **changes)

    @staticmethod
    def stored(**changes: Unpack[QosChanges]) -> Qos:
        """Reliable, and kept on the hub's disk with or without subscribers."""
        return replace(_native.class_defaults("stored"), **changes)


@dataclass(frozen=True, slots=True, kw_only=True)
class Minimum:
    """The least that a publisher or a subscriber accepts as its grant."""

    reliable: bool = False
    ttl: float | None = None
    rate: float | None = None
    message_bytes: int | None = None


@dataclass(frozen=True, slots=True)
class Schema:
    """Describes a flow's payloads. The hub passes it on and never interprets it."""

    name: str
    encoding: str = ""
    definition_encoding: str = ""
    definition: bytes = b""


@dataclass(frozen=True, slots=True)
class Stop:
    """There is no fresh command, so the machine must stop."""

    reason: Literal["deadline", "paused", "closed", "taken_over", "held"]


@dataclass(frozen=True, slots=True)
class Gap:
    """Messages of a reliable flow that will not come. `count` is None if it cannot be known."""

    flow: Flow
    count: int | None
    reason: Literal["expired", "too_slow", "interrupted", "deleted"]


@dataclass(frozen=True, slots=True)
class FlowOpened:
    """A flow that matches the pattern has begun."""

    flow: Flow


@dataclass(frozen=True, slots=True)
class FlowClosed:
    """A flow has ended, for a `reason` such as "publisher_stopped"."""

    flow: Flow
    reason: str
    cause: str | None
    message: str | None


@dataclass(frozen=True, slots=True)
class DeadlineMissed:
    """A flow has been silent for longer than its deadline."""

    flow: Flow


@dataclass(frozen=True, slots=True)
class FlowRefused:
    """A flow matches the pattern but not the subscriber's options."""

    code: str
    message: str


FlowEvent: TypeAlias = Message | Gap | FlowOpened | FlowClosed | DeadlineMissed | FlowRefused


@dataclass(frozen=True, slots=True)
class Event:
    """A change in the connection, or trouble with a flow.

    "connected" has a `hub`, and the last four kinds have a `reason`. A "warning" names its `flow`.
    If its reason is "path_too_slow", it has the `ttl_needed` too.
    """

    kind: Literal[
        "connected", "degraded", "recovering", "disconnected", "refused", "standby", "warning"
    ]
    message: str
    hub: str | None
    reason: str | None
    flow: str | None = None
    ttl_needed: float | None = None

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True, slots=True)
class Link:
    """The connection as it is now."""

    state: Literal["connected", "degraded", "recovering", "closing"]
    hub: str
    round_trip: float
    sent_datagrams: int
    lost_datagrams: int


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """What one of the hub's addresses gave. It prints as `flowhub ping --verbose` shows it.

    `problem` is None if the hub accepted the credential. `command_ttl_left` is what the default
    command TTL leaves for the commander's own round trip, or None if it does not fit this path.
    """

    hub: str
    address: str | None
    problem: str | None
    round_trip: float | None
    command_ttl_left: float | None
    mtu: int | None
    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class Ledger:
    """What has become of a client's messages. `drops` has each reason that has occurred."""

    published: int
    received: int
    copied: int
    sent: int
    delivered: int
    queued: int
    drops: dict[str, int]


@dataclass(frozen=True, slots=True)
class PublisherStatus:
    """Where a publication stands.

    `changes` says what the hub reduced, and why. `away` is how many subscribers are out of reach.
    """

    state: Literal["negotiating", "active", "paused", "closing", "closed", "expired"]
    grant: Qos | None
    changes: list[str]
    subscribed: bool
    error: Error | None
    away: int
