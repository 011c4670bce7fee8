"""SGLang's own `/generate`, the only route of its that takes a `stream_interval`.

It stands in for a completions request only when every field of that request has a known place here.
"""

from dataclasses import dataclass

from engine_adapter.contract import Headers, ReplyInfo, Step
from engine_adapter.fields import without
from engine_adapter.json_text import Json, loads
from engine_adapter.wire import faults
from engine_adapter.wire.readers import Reader, ids_of, text_of

_SAMPLING = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "seed": "sampling_seed",
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "logit_bias", "stop_token_ids", "ignore_eos")},
    **{name: name for name in ("presence_penalty", "frequency_penalty", "repetition_penalty", "skip_special_tokens")},
}
_AT_THE_TOP = {"prompt": "input_ids", **{name: name for name in ("stream", "cache_salt", "extra_key", "priority")}}
_IMPLIED = ("model", "stream_options", "return_token_ids")
_READ_BY_OPENAI_ROUTES_ALONE = ("x-smg-routing-key", "x-data-parallel-rank")
_CHANGE_THE_ROUTE = ("preferred_sampling_params", "tokenizer_metrics_allowed_custom_labels")
_LONGEST_CUMULATIVE = 1024
"""Past so many tokens, events that each repeat the whole output cost more than a short interval saves."""


@dataclass(frozen=True, slots=True)
class GenerateRoute:
    """How one server's `/generate` behaves."""

    model: str
    least_interval: int
    """The operator's own, which a request's would replace."""
    is_incremental: bool
    """If not, each event holds all of the output so far."""
    reports_cache: bool

    @classmethod
    def of(cls, model: str, server_info: Json) -> "GenerateRoute | None":
        """None behind a router, and under settings that make the route answer otherwise than completions do."""
        if not isinstance(server_info.get("stream_interval"), int) or any(map(server_info.get, _CHANGE_THE_ROUTE)):
            return None
        if "incremental_streaming_output" not in server_info:
            return None
        flags = (bool(server_info.get(name)) for name in ("incremental_streaming_output", "enable_cache_report"))
        return cls(model, server_info["stream_interval"], *flags)

    def body(self, completion: Json, interval: int, headers: Headers) -> Json | None:
        """The same request for this route, if it can be made, and is worth making."""
        fields = without(completion, *_IMPLIED)
        is_alike = completion["model"] == self.model and fields.keys() <= _SAMPLING.keys() | _AT_THE_TOP.keys()
        if not (is_alike and fields.get("stream")) or any(name in headers for name in _READ_BY_OPENAI_ROUTES_ALONE):
            return None
        repeated = 0 if self.is_incremental else fields["max_tokens"]
        if interval <= self.least_interval or repeated > _LONGEST_CUMULATIVE * interval:
            return None
        sampling = {_SAMPLING[name]: value for name, value in fields.items() if name in _SAMPLING}
        body = {_AT_THE_TOP[name]: value for name, value in fields.items() if name in _AT_THE_TOP}
        return body | {"sampling_params": sampling | {"stream_interval": interval}}


class GenerateReader(Reader):
    """Fills in the receipt as the completions route would have."""

    __slots__ = ("_characters", "_route", "_tokens")

    def __init__(self, route: GenerateRoute, reply_info: ReplyInfo) -> None:
        super().__init__(None, reply_info)
        self._route = route
        self._characters = self._tokens = 0

    def read(self, payload: bytes) -> Step | None:
        if payload == b"[DONE]":
            self.done = True
            return None
        event = loads(payload)
        if event.get("error"):
            raise faults.error_from_json(event)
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
            raise faults.error_from_json({"error": {"message": reason.get("message"), "code": reason["status_code"]}})
        self.finish(reason["type"])
        cached = meta.get("cached_tokens") if self._route.reports_cache else None
        self.usage = meta["prompt_tokens"], meta["completion_tokens"], cached
        self.stopped_at = reply_info.choice["matched_stop"] = reason.get("matched")
        reply_info.id = reply_info.id or meta["id"]
        reply_info.usage["reasoning_tokens"] = meta.get("reasoning_tokens", 0)
        reply_info.usage["prompt_tokens_details"] = {"cached_tokens": cached} if cached else None
