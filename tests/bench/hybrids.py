"""Hybrid models on the bundled engine, on a CPU: what batching gains, and how often a distilled MTP head is right.

Weights are random, in about the shapes of real models, except for one tiny model that is trained here.
"""

import asyncio
import tempfile
import time
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from tests.bench.table import print_table
from tests.engine_adapter.local import distilled, tiny
from tests.engine_adapter.local.served import served
from tests.serving import in_process

STREAMS, PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 8, 256, 24, 2
QWEN = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
GRANITE = {
    "vocab_size": 100352,
    "hidden_size": 768,
    "shared_intermediate_size": 2048,
    "num_hidden_layers": 32,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "num_local_experts": 0,
    "mamba_n_heads": 48,
    "mamba_d_state": 128,
    "layer_types": (["linear_attention"] * 7 + ["full_attention"]) * 4,
    "tie_word_embeddings": True,
}


def sized(kind, shape):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape), dtype=torch.bfloat16)


MODELS = {
    "tiny Qwen 3.5": lambda: tiny.model("qwen3_5_text"),
    "tiny Nemotron 3": lambda: tiny.model("nemotron_h"),
    "tiny LFM2": lambda: tiny.model("lfm2"),
    "Qwen 3.5, 0.8B": lambda: sized("qwen3_5_text", QWEN),
    "Granite 4-H, 350M": lambda: sized("granitemoehybrid", GRANITE),
}


def seconds(engine, streams, prompt_tokens, new_tokens):
    """The best of the rounds, each with new prompts."""
    times = []
    for turn in range(ROUNDS):
        prompts = [tiny.prompt(prompt_tokens, turn * streams + index) for index in range(streams)]
        start = time.perf_counter()
        tiny.complete(engine, prompts, new_tokens)
        times.append(time.perf_counter() - start)
    return min(times)


def decoding(engine, streams):
    return streams * NEW_TOKENS / seconds(engine, streams, 4, NEW_TOKENS)


def prefill(engine):
    return PROMPT_TOKENS / seconds(engine, 1, PROMPT_TOKENS, 1)


def batching():
    rows = []
    for name, build in MODELS.items():
        with tempfile.TemporaryDirectory() as place:
            folder, options = tiny.save(name, Path(place), build()), {"dtype": "auto", "draft_tokens": 0}
            engine = tiny.engine(folder, runner="general", **options)
            general = [decoding(engine, 1), prefill(engine)]
            engine = tiny.engine(folder, **options)
            assert engine.runner.paged
            alone, together = decoding(engine, 1), decoding(engine, STREAMS)
            rows.append([name, alone, together, together / alone, prefill(engine), *general])
    header = ["model", "one stream", f"{STREAMS} streams", "ratio", "prefill", "general runner", "its prefill"]
    print_table(f"Tokens/s with no drafts, on {torch.get_num_threads()} threads", header, rows)


async def acceptance():
    rows = []
    for name, steps in (("untrained", 0), ("distilled", distilled.HEAD_STEPS)):
        with tempfile.TemporaryDirectory() as place, served(distilled.save(Path(place), steps)) as (url, engine):
            async with in_process(upstream=url, format="hermes") as proxy:
                for start in distilled.HELD_OUT:
                    await distilled.ask(proxy, start)
        drafted, accepted = (
            int(tiny.counted(engine, each, drafter="mtp")) for each in ("draft_tokens", "accepted_draft_tokens")
        )
        per_step = tiny.counted(engine, "generated_tokens") / tiny.counted(engine, "steps")
        rows.append([name, drafted, accepted, f"{accepted / drafted:.0%}", per_step])
    title = f"A tiny Qwen 3.5's MTP head, on {len(distilled.HELD_OUT)} held-out required calls through the proxy"
    print_table(title, ["head", "drafted", "accepted", "share", "tokens a step, all drafters"], rows)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    batching()
    torch.set_num_threads(1)  # So that training gives the same weights on any number of cores.
    asyncio.run(acceptance())
