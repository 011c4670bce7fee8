"""Every field of vLLM's and SGLang's Chat requests, classed by how to see that it works through us."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tests.servers.examples import CITY, NO_THINKING, PARIS, TOOLS, after_thought, json_format, written
from tests.servers.models import JSON_CALLER

COUNTING = "one two three four five six seven eight"
"""Each word is one token."""
TWO, FOUR = 1403, 3116
"""The ids of " two" and " four"."""
BEGUN = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "one two"}]
CALLS = written(JSON_CALLER, PARIS, ("get_time", {"city": "Rome"}))
CONTINUED = {"messages": BEGUN, "add_generation_prompt": False, "continue_final_message": True}
UNSTREAMED = {"stream": False, "stream_options": None}
META = {"return_meta_info": True, **UNSTREAMED}


def reply(outcome):
    return outcome.choices


def prompt(outcome):
    return outcome.generations[0].prompt


def sampled(*names):
    """What the engine was told, under either server's name for it."""
    return lambda outcome: [outcome.generations[0].sampling.get(name) for name in names]


def said(*names):
    """The reply's own fields. A stream may cut a list anywhere, and repeat any other value."""

    def values(outcome):
        found = [value for name in names for value in outcome.said(name)]
        return [item for value in found if isinstance(value, list) for item in value] or found[-1:]

    return values


def has(name, key):
    """For a field whose values differ from run to run."""
    return lambda outcome: any(key in each for value in outcome.said(name) for each in value)


def scores(outcome):
    tokens = [token for logprobs in outcome.said("logprobs") for token in logprobs["content"]]
    return [(each["token"], each["bytes"], sorted(top["token"] for top in each["top_logprobs"])) for each in tokens[:3]]


def progress(outcome):
    """Whether every chunk has the usage so far."""
    counts = [(event.get("usage") or {}).get("completion_tokens") for event in outcome.events if event["choices"]]
    counts = counts[1:-1]
    return bool(counts) and None not in counts and counts == sorted(counts) and counts[-1] > 1


@dataclass
class Effect:
    """With `value`, `seen` differs from what it is without it, and is the same directly and through us."""

    value: object
    seen: Callable = reply
    script: str = COUNTING
    beside: dict = field(default_factory=lambda: NO_THINKING)
    """The other fields of both requests."""
    without: dict = field(default_factory=dict)
    """What the request without the field needs in its place."""


def given(**fields):
    return NO_THINKING | fields


EFFECTS = {
    # OpenAI's
    "messages": Effect([{"role": "user", "content": "Count."}], prompt),
    "max_tokens": Effect(3),
    "max_completion_tokens": Effect(3),
    "n": Effect(2, beside=given(temperature=1)),
    "stop": Effect(["ree fo"]),
    "temperature": Effect(0.25, sampled("temperature")),
    "top_p": Effect(0.5, sampled("top_p")),
    "seed": Effect(7, sampled("seed", "sampling_seed")),
    "frequency_penalty": Effect(0.5, sampled("frequency_penalty")),
    "presence_penalty": Effect(0.5, sampled("presence_penalty")),
    "logit_bias": Effect({"9": 3}, sampled("logit_bias")),
    "logprobs": Effect(True, scores, "🦩 flies"),
    "top_logprobs": Effect(2, scores, beside=given(logprobs=True)),
    "response_format": Effect(json_format(CITY), script='{"city": "Oslo", "size": 1, "population": 7}'),
    "stream": Effect(True, said("object"), without=UNSTREAMED),
    "stream_options": Effect(
        {"include_usage": True, "continuous_usage_stats": True}, progress, beside=given(stream=True)
    ),
    "tools": Effect(TOOLS, prompt, CALLS),
    "tool_choice": Effect("required", lambda outcome: bool(outcome.reply.calls), "Sunny.", given(tools=TOOLS)),
    "reasoning_effort": Effect("none", prompt, beside={}),
    # The prompt
    "chat_template_kwargs": Effect({"enable_thinking": False}, prompt, beside={}),
    "thinking": Effect({"type": "disabled"}, prompt, beside={}),
    "documents": Effect([{"title": "Oslo", "text": "It is cold."}], prompt),
    "add_generation_prompt": Effect(False, prompt),
    "continue_final_message": Effect(
        True, prompt, beside=given(**CONTINUED), without={"continue_final_message": False}
    ),
    "truncate_prompt_tokens": Effect(9, prompt),
    "truncation_side": Effect(
        "right", prompt, beside=given(truncate_prompt_tokens=9), without={"truncation_side": "left"}
    ),
    "input_ids": Effect([9, 10, 11], prompt),
    # Sampling
    "top_k": Effect(5, sampled("top_k")),
    "min_p": Effect(0.25, sampled("min_p")),
    "repetition_penalty": Effect(1.25, sampled("repetition_penalty")),
    "min_tokens": Effect(3, sampled("min_tokens", "min_new_tokens")),
    "allowed_token_ids": Effect([TWO, FOUR], sampled("allowed_token_ids")),
    "bad_words": Effect(["nine"], sampled("bad_words")),
    "vllm_xargs": Effect({"colour": "red"}, sampled("extra_args")),
    "custom_params": Effect({"colour": "red"}, lambda outcome: "red" in str(sampled("custom_params")(outcome))),
    "stream_interval": Effect(4, sampled("stream_interval"), beside=given(stream=True)),
    "repetition_detection": Effect(
        {"max_pattern_size": 2, "min_pattern_size": 1, "min_count": 3}, script="a" + " two" * 9
    ),
    "use_beam_search": Effect(
        True,
        lambda outcome: (outcome.choices, len(outcome.generations) > 2),
        beside=given(n=2, max_tokens=3, temperature=1),
    ),
    # Where a reply ends
    "ignore_eos": Effect(True, lambda outcome: (outcome.reply.ending, outcome.tokens), "one two", given(max_tokens=6)),
    "stop_token_ids": Effect([FOUR], lambda outcome: (outcome.choices, said("stop_reason", "matched_stop")(outcome))),
    "stop_regex": Effect("f[a-z]+r"),
    "include_stop_str_in_output": Effect(True, beside=given(stop=["ree fo"])),
    "no_stop_trim": Effect(True, beside=given(stop=["ree fo"])),
    # A client's own grammar, which waits for the reasoning
    "structured_outputs": Effect({"regex": "[0-9]{2}"}, script=after_thought("It is 12."), beside={}),
    "regex": Effect("[0-9]{2}", script=after_thought("It is 12."), beside={}),
    "ebnf": Effect("root ::= [0-9] [0-9]", script=after_thought("It is 12."), beside={}),
    # The reply
    "echo": Effect(True, script=" three", beside=given(**CONTINUED)),
    "include_reasoning": Effect(False, script=after_thought("Sunny."), beside={}),
    "separate_reasoning": Effect(False, script=after_thought("Sunny."), beside={}),
    "stream_reasoning": Effect(
        False,
        lambda outcome: (outcome.choices, len(outcome.said("reasoning_content")) > 2),
        after_thought("Sunny."),
        {"stream": True, "delay": 0.01},
    ),
    "request_id": Effect("order-17", lambda outcome: "order-17" in outcome.events[0]["id"] and outcome.events[0]["id"]),
    "rid": Effect("order-17", lambda outcome: "order-17" in outcome.events[0]["id"] and outcome.events[0]["id"]),
    "return_token_ids": Effect(True, said("prompt_token_ids", "token_ids", "response_token_ids")),
    "return_prompt_token_ids": Effect(True, said("prompt_token_ids"), beside=given(**UNSTREAMED)),
    "return_prompt_text": Effect(True, said("prompt_text")),
    "return_tokens_as_token_ids": Effect(True, scores, beside=given(logprobs=True)),
    "return_meta_info": Effect(True, has("meta_info", "cached_tokens"), beside=given(**UNSTREAMED)),
    "return_input_ids_in_sglext": Effect(True, said("sglext")),
    "return_output_ids_in_sglext": Effect(True, said("sglext")),
    "return_weight_versions": Effect(True, said("weight_versions")),
    "return_flat_raw_output_top_logprobs": Effect(
        True, has("meta_info", "_flat"), beside=given(logprobs=True, top_logprobs=2, **META)
    ),
    "logprob_token_ids": Effect([TWO], scores, beside=given(logprobs=True)),
}

DIFFERENT_BY_DESIGN = {
    "model": "With one model served, any name means it.",
    "user": "Neither server uses it, so it goes only to a chat route.",
    "parallel_tool_calls": "We hold to one call, also where SGLang would deliver two.",
    "skip_special_tokens": "We parse first, and skip them afterwards.",
    "thinking_token_budget": "We close the reasoning, with or without a reasoning parser on the server.",
    "cache_salt": "It is joined with the API key's.",
    "spaces_between_special_tokens": "It must be off for markers to be read. It changes only slow tokenizers' text.",
}
"""Tests of their own show what each does."""

FOR_MEDIA = {
    *("media_io_kwargs", "mm_processor_kwargs", "max_dynamic_patch", "min_dynamic_patch", "use_audio_in_video"),
    *("images_config", "video_config", "doc_split_options"),
}
RELAYED = FOR_MEDIA | {
    # They need weights, a GPU, several servers or a flag, or show nothing in a reply.
    *("watermarking", "watermark", "length_penalty", "add_special_tokens", "prompt_logprobs", "task"),
    *("mm_payload", "return_mm_kwargs", "return_token_offsets"),
    *("priority", "session_id", "session_params", "extra_key", "custom_logit_processor"),
    *("kv_transfer_params", "ec_transfer_params", "bootstrap_host", "bootstrap_port", "bootstrap_room"),
    *("routed_dp_rank", "disagg_prefill_dp_rank", "routed_experts_prompt_start", "routed_experts_start_len"),
    *("return_hidden_states", "return_routed_experts", "return_cached_tokens_details", "return_spec_tokens_details"),
    *("return_sampling_mask", "sampling_logprobs_mode", "return_flat_raw_top_logprobs_b64"),
    *("return_flat_raw_sampling_mask", "return_flat_raw_sampling_mask_b64"),
}
"""The server is shown to read these on the route that we take: it refuses a value of the wrong type."""

REFUSED = {
    "chat_template": "The server would run the client's template.",
    "lora_path": "It names a path on the server. `model` can name an adapter.",
}
