"""What can go wrong. The first argument of each exception is its message."""


class Error(Exception):
    """The base of every exception that flowhub raises."""

    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""


class CredentialError(Error):
    """The credential is missing, damaged, or made for another hub."""


class UnreachableError(Error, ConnectionError):
    """No hub answers."""


class TimedOutError(Error, TimeoutError):
    """The timeout passed."""


class InvalidError(Error, ValueError):
    """A name, pattern, QoS, schema or other argument is not well formed."""


class TooLargeError(Error, ValueError):
    """A message is over its flow's limit, or an Operation's JSON is over 1 MiB."""


class ClosedError(Error):
    """The client, or this part of it, has been closed."""


class OperationError(Error):
    """The Operation ran and reported an error. A handler may raise it to fail a call."""


class RefusedError(Error):
    """The hub said no. `code` is a word such as "forbidden" or "name_held"."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message, code)
        self.code = code


class FlowClosedError(Error):
    """The hub ended the publication, as when another publisher took its name."""

    def __init__(self, message: str, reason: str, cause: str | None) -> None:
        super().__init__(message, reason, cause)
        self.reason = reason
        self.cause = cause


class UndeliveredError(Error):
    """So many subscribers have `missed` a message. If it is none, no one had them all."""

    def __init__(self, message: str, missed: int) -> None:
        super().__init__(message, missed)
        self.missed = missed


class UnconfirmedError(Error):
    """These reliable `messages` could not be sent again after a lost connection."""

    def __init__(self, message: str, messages: int) -> None:
        super().__init__(message, messages)
        self.messages = messages
