"""The client of flowhub, a hub for robot fleets. `flowhub.aio` has the same calls for asyncio.

with flowhub.connect() as client:
    for message in client.subscribe("/*/odometry"):
        print(message.flow.name, message.payload)
"""

from . import _native, aio
from ._blocking import (
    Call,
    Client,
    CommandReceiver,
    Publisher,
    Service,
    Subscriber,
    connect,
    diagnose,
    start,
)
from ._common import Request
from ._errors import (
    ClosedError,
    CredentialError,
    Error,
    FlowClosedError,
    InvalidError,
    OperationError,
    RefusedError,
    TimedOutError,
    TooLargeError,
    UnconfirmedError,
    UndeliveredError,
    UnreachableError,
)
from ._native import Flow, Message
from ._types import (
    DeadlineMissed,
    Diagnosis,
    Event,
    FlowClosed,
    FlowEvent,
    FlowOpened,
    FlowRefused,
    Gap,
    Ledger,
    Link,
    Minimum,
    PublisherStatus,
    Qos,
    Schema,
    Stop,
)

__version__ = _native.VERSION

__all__ = [
    "Call",
    "Client",
    "ClosedError",
    "CommandReceiver",
    "CredentialError",
    "DeadlineMissed",
    "Diagnosis",
    "Error",
    "Event",
    "Flow",
    "FlowClosed",
    "FlowClosedError",
    "FlowEvent",
    "FlowOpened",
    "FlowRefused",
    "Gap",
    "InvalidError",
    "Ledger",
    "Link",
    "Message",
    "Minimum",
    "OperationError",
    "Publisher",
    "PublisherStatus",
    "Qos",
    "RefusedError",
    "Request",
    "Schema",
    "Service",
    "Stop",
    "Subscriber",
    "TimedOutError",
    "TooLargeError",
    "UnconfirmedError",
    "UndeliveredError",
    "UnreachableError",
    "aio",
    "connect",
    "diagnose",
    "start",
]
