"""Fields that vLLM and SGLang add to their own Responses and Messages routes.

Their chat routes know these under the same names, so they go into `Request.extra` unchanged. A field that the servers
ignore on a route is ignored there by us too.
"""

from collections.abc import Set

from engine_adapter import HANDOVERS, Json
from proxy.reply import Finished

ON_MESSAGES = frozenset(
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
ON_RESPONSES = ON_MESSAGES | {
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


def handed_over(finished: Finished) -> Json:
    """What a router takes from this reply to the server that decodes."""
    return server_fields(finished.reply_info.reply, HANDOVERS)
