"""The errors that reach a client, and the codes that tell the engine's failures apart."""

CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
UPSTREAM_ERROR = "upstream_error"
UPSTREAM_TIMEOUT = "upstream_timeout"
UPSTREAM_UNREACHABLE = "upstream_unreachable"


class ApiError(Exception):
    """A failure that reaches the client, with this status and these words."""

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
        self.status, self.message, self.code, self.param, self.retry_after = status, message, code, param, retry_after


class EngineError(ApiError):
    """The engine refused, failed or could not be reached."""

    @property
    def is_outage(self) -> bool:
        """It says nothing about the request, which may work later. A refusal comes as a 400, or even a 500."""
        return self.status in (401, 403, 408, 429, 502, 503, 504)
