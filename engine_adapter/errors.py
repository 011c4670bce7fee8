"""The errors that reach a client, and the codes that tell the engine's failures apart."""

CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
UPSTREAM_ERROR = "upstream_error"
UPSTREAM_TIMEOUT = "upstream_timeout"
UPSTREAM_UNREACHABLE = "upstream_unreachable"


class ApiError(Exception):
    """An error that reaches the client, with this HTTP status and this message."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        retry_after: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param
        self.retry_after = retry_after


class EngineError(ApiError):
    """The engine refused, failed or could not be reached."""

    @property
    def is_outage(self) -> bool:
        """Whether the error says nothing about the request itself, so that the same request may work later.

        500 does not count, because some servers refuse a bad request with it.
        """
        return self.status in (401, 403, 408, 429, 502, 503, 504)


def upstream_error(message: str) -> EngineError:
    """The error for a server that answered with something that we cannot use."""
    return EngineError(502, message, code=UPSTREAM_ERROR)


def unsupported_field(field: str, server: str) -> EngineError:
    """The error for a request field that this server cannot honour."""
    return EngineError(400, f"`{field}` is not supported by {server}.", code="unsupported_parameter", param=field)
