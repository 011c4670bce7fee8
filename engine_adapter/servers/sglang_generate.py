"""SGLang's native `/generate`, the only one of its routes that takes a `stream_interval`.

We use it in place of a completions request only when every field of that request has a known equivalent here.
"""

from dataclasses import dataclass

from engine_adapter.contract import Headers, ReplyInfo, Step
from engine_adapter.extra_fields import without
from engine_adapter.json_text import Json, loads
from engine_adapter.wire.error_replies import error_from_json
from engine_adapter.wire.readers import EventReader, ids_of, text_of

_SAMPLING = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "seed": "sampling_seed",
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "logit_bias", "stop_token_ids", "ignore_eos")},
    **{name: name for name in ("presence_penalty", "frequency_penalty", "repetition_penalty", "skip_special_tokens")},
}
"""A completions request's fields, and their names in `sampling_params`."""
_TOP_LEVEL = {"prompt": "input_ids", **{name: name for name in ("stream", "cache_salt", "extra_key", "priority")}}
"""The fields that go at the top level of the body instead."""
_IMPLIED = ("model", "stream_options", "return_token_ids")
"""The fields that `/generate` does not need."""
_READ_BY_OPENAI_ROUTES_ALONE = ("x-smg-routing-key", "x-data-parallel-rank")
"""Headers that `/generate` would ignore."""
_CHANGE_THE_ROUTE = ("preferred_sampling_params", "tokenizer_metrics_allowed_custom_labels")
"""Server settings under which `/generate` behaves differently from the completions route."""
_MAX_CUMULATIVE_EVENTS = 1024
"""Where each event repeats the whole output, more events than this cost more than pacing saves."""


@dataclass(frozen=True, slots=True)
class GenerateRoute:
    """How one server's `/generate` behaves."""

    model: str
    min_interval: int
    """The operator's --stream-interval. A request's own replaces it, so we never ask for less."""
    is_incremental: bool
    """Each event holds only new output. If not, each holds all of the output so far."""
    reports_cache: bool
    """The operator has chosen to report cached tokens to clients."""

    @classmethod
    def of(cls, model: str, server_info: Json) -> "GenerateRoute | None":
        """None if the route cannot be used: behind a router, on an older version, or under some settings."""
        if not isinstance(server_info.get("stream_interval"), int) or any(map(server_info.get, _CHANGE_THE_ROUTE)):
            return None
        if "incremental_streaming_output" not in server_info:
            return None
        return cls(
            model,
            min_interval=server_info["stream_interval"],
            is_incremental=bool(server_info["incremental_streaming_output"]),
            reports_cache=bool(server_info.get("enable_cache_report")),
        )

    def body(self, completion: Json, interval: int, headers: Headers) -> Json | None:
        """The completions request as a body for this route. None if it has no equivalent, or would save nothing."""
        fields = without(completion, *_IMPLIED)
        is_alike = completion["model"] == self.model and fields.keys() <= _SAMPLING.keys() | _TOP_LEVEL.keys()
        if not (is_alike and fields.get("stream")) or any(name in headers for name in _READ_BY_OPENAI_ROUTES_ALONE):
            return None
        repeated = 0 if self.is_incremental else fields["max_tokens"]
        if interval <= self.min_interval or repeated > _MAX_CUMULATIVE_EVENTS * interval:
            return None
        sampling = {_SAMPLING[name]: value for name, value in fields.items() if name in _SAMPLING}
        body = {_TOP_LEVEL[name]: value for name, value in fields.items() if name in _TOP_LEVEL}
        return body | {"sampling_params": sampling | {"stream_interval": interval}}


class GenerateReader(EventReader):
    """Reads the events of `/generate`, and fills in the reply info as the completions route would have."""

    __slots__ = ("_characters", "_route", "_tokens")

    def __init__(self, route: GenerateRoute, reply_info: ReplyInfo) -> None:
        super().__init__(None, reply_info)
        self._route = route
        self._characters = self._tokens = 0
        """How much of each event repeats earlier ones."""

    def read(self, payload: bytes) -> Step | None:
        if payload == b"[DONE]":
            self.done = True
            return None
        event = loads(payload)
        if event.get("error"):
            raise error_from_json(event)
        text, ids = text_of(event["text"]), event["output_ids"]
        step = Step(text[self._characters :], ids_of(ids[self._tokens :]))
        if not self._route.is_incremental:
            self._characters, self._tokens = len(text), len(ids)
        if event["meta_info"]["finish_reason"]:
            self._end(event["meta_info"])
        return step if step.text or step.ids else None

    def _end(self, meta: Json) -> None:
        reason, reply_info = meta["finish_reason"], self.reply_info
        if reason["type"] == "abort" and reason.get("status_code"):
            raise error_from_json({"error": {"message": reason.get("message"), "code": reason["status_code"]}})
        self.finish(reason["type"])
        cached = meta.get("cached_tokens") if self._route.reports_cache else None
        self.usage = meta["prompt_tokens"], meta["completion_tokens"], cached
        self.stopped_at = reply_info.choice["matched_stop"] = reason.get("matched")
        reply_info.id = reply_info.id or meta["id"]
        reply_info.usage["reasoning_tokens"] = meta.get("reasoning_tokens", 0)
        reply_info.usage["prompt_tokens_details"] = {"cached_tokens": cached} if cached else None
