"""The fields that Responses and Messages pass on: those that vLLM and SGLang add to their own routes for these APIs.

The servers' chat routes know these fields under the same names, so they go into `Request.extra` unchanged. Where the
servers ignore a field on a route, so do we. Chat needs no list, since it passes on every field that it does not know.
"""

from collections.abc import Set

from engine_adapter import HANDOVER_FIELDS, Json
from proxy.reply import Finished

PASSED_ON_MESSAGES = frozenset(
    {
        "bootstrap_host",
        "bootstrap_port",
        "bootstrap_room",
        "cache_salt",
        "disagg_prefill_dp_rank",
        "ec_transfer_params",
        "kv_transfer_params",
        "min_tokens",
        "routed_dp_rank",
        "vllm_xargs",
        "watermarking",
    }
)
PASSED_ON_RESPONSES = PASSED_ON_MESSAGES | {
    "extra_key",
    "ignore_eos",
    "include_reasoning",
    "include_stop_str_in_output",
    "media_io_kwargs",
    "mm_processor_kwargs",
    "priority",
    "request_id",
    "session_id",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "stop_token_ids",
    "structured_outputs",
}


def server_fields(data: Json, names: Set[str]) -> Json:
    return {name: value for name, value in data.items() if name in names and value is not None}


def handover_fields(finished: Finished) -> Json:
    """The reply's fields that a router carries from the server that read the prompt to the one that decodes."""
    return server_fields(finished.reply_info.reply, HANDOVER_FIELDS)
