"""What an operator can set on the bundled engine. Each field is also a flag and an environment variable."""

from typing import Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"


class EngineOptions(BaseModel):
    """The bundled engine's settings."""

    model: str = Field(DEFAULT_MODEL, description="The model for the bundled engine: a Hugging Face id or a folder.")
    device: str = Field(
        "auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="cpu, cuda or cuda:N; auto takes CUDA if there is one."
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="Precision of the model; auto takes the fastest one that keeps the checkpoint's weights."
    )
    context_length: PositiveInt | None = Field(
        None, description="The most tokens of prompt and output together. By default, the model's own limit."
    )
    trust_remote_code: bool = Field(False, description="Run Python code that comes with the model or tokenizer.")
    runner: Literal["auto", "eager", "general"] = Field(
        "auto",
        description="auto uses the fast paged runner where it fits the model; eager does so without CUDA graphs; "
        "general never does.",
    )
    draft_model: str | None = Field(None, description="A small model with the same vocabulary that drafts tokens.")
    draft_tokens: NonNegativeInt = Field(15, le=31, description="The most tokens drafted in a step; 0 turns it off.")
    max_batch: PositiveInt = Field(64, description="The most choices that the bundled engine decodes at once.")
    max_queue: PositiveInt = Field(1024, description="The most choices that wait for a place in the batch.")
    cache_tokens: PositiveInt | None = Field(
        None, description="Size of the KV cache in tokens. By default it is sized from free memory."
    )
