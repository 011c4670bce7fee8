"""The fields that mean the same in every dialect: sampling, reasoning, and those that we refuse."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from engine_adapter import Json, Sampling
from proxy.dialects.wire import Integer, Name, Wire, missing, unsupported

TokenCount = Annotated[Integer, Field(ge=1)]
Budget = Annotated[Integer, Field(ge=0)]
TopLogprobs = Annotated[Integer, Field(ge=0, le=20)]
LogitBias = dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float]
_Probability = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _without_empty(stops: list[str]) -> list[str]:
    return [stop for stop in stops if stop]


StopStrings = Annotated[
    list[Annotated[str, Field(max_length=1024)]],
    Field(max_length=64),
    BeforeValidator(_listed),
    AfterValidator(_without_empty),
]


class Refusal(NamedTuple):
    reason: str
    harmless: object = None
    """A value that asks for what we do anyway."""


CHAT_FIELDS = dict.fromkeys(
    ["logit_bias", "logprobs", "max_completion_tokens", "reasoning_effort", "response_format"],
    Refusal("it is a field of /v1/chat/completions"),
) | {"n": Refusal("a reply has one choice", 1), "chat_template": Refusal("a request may not supply a template")}
"""The other dialects ignore fields that they do not know, but to ignore one of these would change the answer."""


def refuse(fields: Mapping[str, Any], refusals: Mapping[str, Refusal]) -> None:
    for name, value in fields.items():
        if (refusal := refusals.get(name)) and value != refusal.harmless:
            raise unsupported(name, refusal.reason)


class CommonFields(Wire):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    stream: bool = False
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: _Probability | None = None
    top_k: Annotated[Integer, Field(ge=-1)] | None = None
    min_p: _Probability | None = None
    seed: Integer | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)

    @property
    def unknown(self) -> Json:
        return self.model_extra or {}

    def sampling(
        self, max_tokens: int | None, logit_bias: Mapping[str, float] | None = None, logprobs: int | None = None
    ) -> Sampling:
        return Sampling(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            seed=self.seed,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias={int(token): bias for token, bias in logit_bias.items()} if logit_bias else None,
            logprobs=logprobs,
        )


class Thinking(Wire):
    """Anthropic's switch, which clients of DeepSeek and GLM also send on Chat."""

    type: Name = "adaptive"
    budget_tokens: Budget | None = None

    @property
    def enabled(self) -> bool | None:
        """Other types leave it to the model."""
        return {"enabled": True, "disabled": False, "between_tools": False}.get(self.type)


class ReasoningOptions(Wire):
    effort: Name | None = None


class OutputFormat(Wire):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json | None = Field(default=None, alias="schema")
    name: str | None = None
    description: str | None = None

    @property
    def label(self) -> dict[str, str]:
        return self.model_dump(include={"name", "description"}, exclude_none=True)

    def output_schema(self, where: str) -> Json | None:
        if self.type == "json_schema" and self.json_schema is None:
            raise missing(f"{where}.schema")
        return {"text": None, "json_object": {"type": "object"}, "json_schema": self.json_schema}[self.type]
