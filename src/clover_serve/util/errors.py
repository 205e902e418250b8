"""Failures that the user can act on. They are shown as one line, without a traceback."""


class CloverError(Exception):
    """A failure whose message names the cause and the next step."""


class RequestError(CloverError):
    """A request that cannot be served as it stands. `param` names the field at fault."""

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


def too_long(tokens: int, limit: int) -> RequestError:
    """Coding agents recognise this wording, and compact their history."""
    message = f"prompt is too long: {tokens} tokens > {limit} maximum"
    return RequestError(message, param="prompt", code="context_length_exceeded")


class UnavailableError(CloverError):
    """The engine is not taking requests: it is still loading, or has stopped."""


class BusyError(CloverError):
    """The refusal of a request while the queue is full. It is worth sending again after `retry_after` seconds."""

    def __init__(self, message: str, retry_after: int) -> None:
        super().__init__(message)
        self.retry_after = retry_after
