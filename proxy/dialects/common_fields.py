"""The request fields that every dialect has, and the types that the dialects' own fields share."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from engine_adapter import Json, Sampling
from proxy.dialects.request_objects import Integer, Name, RequestObject, missing

TokenCount = Annotated[Integer, Field(ge=1)]
TokenCountOrZero = Annotated[Integer, Field(ge=0)]
TopLogprobs = Annotated[Integer, Field(ge=0, le=20)]
LogitBias = dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float]
"""Its keys are token ids."""
_Probability = Annotated[float, Field(ge=0, le=1)]
_OpenAiPenalty = Annotated[float, Field(ge=-2, le=2)]


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _without_empty(stops: list[str]) -> list[str]:
    return [stop for stop in stops if stop]


StopStrings = Annotated[
    list[Annotated[str, Field(max_length=1024)]],
    Field(max_length=64),
    BeforeValidator(_as_list),
    AfterValidator(_without_empty),
]


class CommonFields(RequestObject):
    """The base of each dialect's body. It keeps the fields that are not declared, to refuse them or pass them on."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    stream: bool = False
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: _Probability | None = None
    top_k: Annotated[Integer, Field(ge=-1)] | None = None
    min_p: _Probability | None = None
    seed: Integer | None = None
    presence_penalty: _OpenAiPenalty | None = None
    frequency_penalty: _OpenAiPenalty | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)

    @property
    def undeclared(self) -> Json:
        return self.model_extra or {}

    def sampling(
        self, max_tokens: int | None, logit_bias: Mapping[str, float] | None = None, logprobs: int | None = None
    ) -> Sampling:
        """The arguments are the settings that each dialect names in its own way, or lacks."""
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


class ThinkingOptions(RequestObject):
    """`thinking`: Anthropic's switch for reasoning, and the reasoning budget."""

    type: Name = "adaptive"
    budget_tokens: TokenCountOrZero | None = None

    @property
    def enabled(self) -> bool | None:
        """None for a type, such as `adaptive`, that lets the model decide whether to reason."""
        return {"enabled": True, "disabled": False, "between_tools": False}.get(self.type)


class ReasoningOptions(RequestObject):
    """An object that sets the reasoning effort. Each dialect has one, under a name of its own."""

    effort: Name | None = None


class OutputFormat(RequestObject):
    """The shape that the answer must have: any text, any JSON object, or JSON that fits a schema."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json | None = Field(default=None, alias="schema")
    name: str | None = None
    description: str | None = None

    @property
    def label(self) -> dict[str, str]:
        """The value for `Request.output_label`."""
        return self.model_dump(include={"name", "description"}, exclude_none=True)

    def output_schema(self, where: str) -> Json | None:
        if self.type == "json_schema" and self.json_schema is None:
            raise missing(f"{where}.schema")
        return {"text": None, "json_object": {"type": "object"}, "json_schema": self.json_schema}[self.type]
