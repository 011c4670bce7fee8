"""Reads a request to `/v1/completions`, in vLLM's form. Nothing that could hurt the engine's thread gets past here."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from engine_adapter.contract import Constraint
from engine_adapter.errors import EngineError
from engine_adapter.local.constraints.vocabulary import ModelVocabulary
from engine_adapter.local.drafters.outline_cursor import Outline
from engine_adapter.local.sequence import SamplingParams

UNSUPPORTED_FIELDS = (
    *("stop", "echo", "suffix", "min_tokens", "allowed_token_ids", "bad_words", "prompt_logprobs", "prompt_embeds"),
    *("response_format", "structured_outputs", "truncate_prompt_tokens", "use_beam_search"),
)
"""These fields of vLLM's would change the answer, so they are refused. Other unknown fields are ignored."""
MAX_OUTLINE_SIZE = 1 << 18
"""An outline with a larger `size` would slow every step. It is ignored, since it cannot change the answer."""

_PenaltyValue = Annotated[float, Field(ge=-2, le=2)]


@dataclass(frozen=True, slots=True)
class LoadedModel:
    """What the HTTP side knows of the model that is served."""

    name: str
    folder: Path
    vocabulary: ModelVocabulary
    context_length: int
    eos_ids: frozenset[int]
    defaults: Mapping[str, float]
    """The sampling parameters of the model's generation config."""


class CompletionStreamOptions(BaseModel):
    """A request's `stream_options`."""

    include_usage: bool | None = None


class CompletionRequest(BaseModel):
    """The body of a request. `constraint` and `outline` are our own fields, and the rest are vLLM's."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False, strict=True)

    prompt: list[int] | str
    add_special_tokens: bool = True
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    max_tokens: PositiveInt | None = None
    temperature: Annotated[float, Field(ge=0, le=1000)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    presence_penalty: _PenaltyValue | None = None
    frequency_penalty: _PenaltyValue | None = None
    repetition_penalty: Annotated[float, Field(ge=0.001, le=1000)] | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    stop_token_ids: list[NonNegativeInt] | None = None
    ignore_eos: bool = False
    constraint: Constraint | None = None
    outline: Outline | None = None
    cache_salt: str | None = None
    stream: bool | None = None
    stream_options: CompletionStreamOptions | None = None
    return_token_ids: bool | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False


def read_request(body: bytes) -> CompletionRequest:
    try:
        request = CompletionRequest.model_validate_json(body)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        field = str(error["loc"][0]) if error["loc"] else None
        raise EngineError(400, f"{field or 'The body'}: {error['msg']}.", param=field) from None
    for field in UNSUPPORTED_FIELDS:
        if (request.model_extra or {}).get(field):
            raise EngineError(400, f"The bundled engine does not support {field}.", param=field)
    return request


def sampling_params(request: CompletionRequest, prompt: list[int], model: LoadedModel) -> list[SamplingParams]:
    """Check the request against the model, and return the params of each of its `n` choices."""
    _check_prompt(prompt, model)
    _check_ids("logit_bias", list(request.logit_bias or ()), model)
    _check_ids("stop_token_ids", request.stop_token_ids or [], model)
    stop_ids = frozenset(request.stop_token_ids or ())
    if request.constraint or not request.ignore_eos:
        stop_ids |= {id for id in model.eos_ids if id < model.vocabulary.size}
    if request.constraint:
        _check_constraint(request.constraint, stop_ids, model)

    names = {"temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"}
    given = request.model_dump(include=names | {"logit_bias", "logprobs"}, exclude_none=True)
    sampling: dict[str, Any] = {**model.defaults, **given}
    if "temperature" not in given and not sampling["temperature"] and given.keys() & {"top_p", "top_k", "min_p"}:
        sampling["temperature"] = 1.0  # Greedy decoding would ignore what the request asks for.
    sampling["top_k"] = max(sampling.get("top_k", 0), 0)
    room = model.context_length - len(prompt)
    limit = min(request.max_tokens or room, room)
    seed = secrets.randbits(63) if request.seed is None else request.seed
    outline = request.outline if request.outline and request.outline.size() <= MAX_OUTLINE_SIZE else None
    return [
        SamplingParams(limit, stop_ids, seed=seed + index, outline=outline, **sampling)
        for index in range(request.n or 1)
    ]


def _check_prompt(prompt: list[int], model: LoadedModel) -> None:
    if not prompt:
        raise EngineError(400, "The prompt is empty.", param="prompt")
    if len(prompt) >= model.context_length:
        message = (
            f"This model's maximum context length is {model.context_length} tokens, "
            f"and the prompt has {len(prompt)} tokens, which leaves no room for output."
        )
        raise EngineError(400, message, code="context_length_exceeded", param="prompt")
    _check_ids("prompt", prompt, model)


def _check_constraint(constraint: Constraint, stop_ids: frozenset[int], model: LoadedModel) -> None:
    markers = [*constraint.openers, *constraint.closers]
    ids = [id for marker in markers for id in marker]
    _check_ids("constraint", ids, model)
    if not all(markers):
        problem = "An opener or closer is empty."
    elif stop_ids.intersection(ids):
        problem = "An opener or closer holds a stop id."
    elif not constraint.closers and (constraint.phase == "reasoning" or constraint.openers):
        problem = "Reasoning needs a closer."
    elif (constraint.budget or 0) < 0:
        problem = "The budget is negative."
    else:
        return
    raise EngineError(400, f"constraint: {problem}", param="constraint")


def _check_ids(field: str, ids: list[int], model: LoadedModel) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < model.vocabulary.size:
        raise EngineError(400, f"{field}: token ids run from 0 to {model.vocabulary.size - 1}.", param=field)
