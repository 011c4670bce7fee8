"""The bundled engine on a GPU, beside transformers' continuous batching and the limit that memory bandwidth sets.

Weights are random, in the shapes of real models, so no network is needed. Each checkpoint is written to a temporary
folder and started as a user's would be, with no drafts. MODELS picks some of them.
"""

import asyncio
import gc
import os
import sys
import tempfile
import time
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path

import aiohttp
import torch
from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from engine_adapter.local.loading.startup import start
from engine_adapter.local.options import EngineOptions
from engine_adapter.local.supervisor import Supervisor
from tests.bench.table import print_table
from tests.engine_adapter.local import tiny


def shape(kind, hidden, intermediate, layers, heads, kv_heads, **more):
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": layers}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 32768}
    return AutoConfig.for_model(kind, **sizes, **attention, **more)


SHAPES = {
    "1B": shape("llama", 2048, 8192, 16, 32, 8, vocab_size=128256, tie_word_embeddings=True),
    "8B": shape("llama", 4096, 14336, 32, 32, 8, vocab_size=128256),
    "hybrid": shape("qwen3_5_text", 2560, 9216, 32, 16, 4, tie_word_embeddings=True),
    # A quarter of Qwen3-30B-A3B's layers, so that it fits wherever the 8B does.
    "experts": shape("qwen3_moe", 2048, 6144, 12, 32, 4, head_dim=128, num_experts=128, moe_intermediate_size=768),
}
NUCLEUS = {"temperature": 0.15, "top_p": 0.9}
"""Random weights give flat logits. This temperature makes the nucleus small, as a trained model's is."""
SEEDS = count()


@dataclass(frozen=True)
class Workload:
    """One row of the table. Its speed counts new tokens over the whole time, or prompt tokens if none are new."""

    prompts: tuple[int, ...]
    new_tokens: int
    sampling: dict = field(default_factory=dict)
    cached: bool = False
    """The prompts were sent before, so the time is that of decoding."""


def workloads(streams=64, short=64, long=16384, new=256):
    return {
        "1 stream": Workload((short,), new),
        f"{streams} streams": Workload((short,) * streams, new),
        f"{streams} streams, top_p": Workload((short,) * streams, new, NUCLEUS),
        f"1 stream, {long:,} tokens of context": Workload((long,), new, cached=True),
        f"{streams} streams, one of them that long": Workload((long, *(short,) * (streams - 1)), new, cached=True),
        f"prefill of {long // 2:,} tokens": Workload((long // 2,), 0),
    }


def speed(generate, workload):
    """Tokens a second, after a short run of the same shape to warm up."""
    new_tokens, prompts = max(workload.new_tokens, 1), []
    for tokens in (min(new_tokens, 8), new_tokens):
        if not (workload.cached and prompts):
            prompts = [tiny.prompt(length, next(SEEDS)) for length in workload.prompts]
        began = time.perf_counter()
        assert generate(prompts, tokens, **workload.sampling) == len(prompts) * tokens
    return (len(prompts) * workload.new_tokens or sum(workload.prompts)) / (time.perf_counter() - began)


def our_speeds(options, rows):
    """The engine's speeds in this process, with no HTTP, and the name of its runner."""
    engine, _ = start(options, Path(options.model))

    def generate(*request, **sampling):
        return sum(map(len, tiny.complete(engine, *request, **sampling)))

    runner = "paged" if engine.runner.paged else "general"
    return {name: speed(generate, workload) for name, workload in rows.items()}, runner


def served_speeds(options, rows):
    """The speeds when tokens are streamed from the engine's own process."""
    supervisor = Supervisor(options)

    async def stream(session, prompt, tokens, sampling):
        body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True, "temperature": 0, "seed": 0}
        async with session.post("/v1/completions", json=body | sampling, raise_for_status=True) as response:
            return (await response.read()).count(b'"choices"')  # With no drafts, an event is a token.

    async def generate(prompts, tokens, sampling):
        connector = aiohttp.UnixConnector(supervisor.socket, limit=0)
        async with aiohttp.ClientSession("http://engine", connector=connector) as session:
            return sum(await asyncio.gather(*(stream(session, prompt, tokens, sampling) for prompt in prompts)))

    with asyncio.Runner() as loop:
        try:
            loop.run(supervisor.start())
            measure = partial(speed, lambda *request, **sampling: loop.run(generate(*request, sampling)))
            return {name: measure(workload) for name, workload in rows.items()}
        finally:
            loop.run(supervisor.stop())


def their_speeds(options, rows):
    model = AutoModelForCausalLM.from_pretrained(options.model, device_map=options.device)
    generation = GenerationConfig(do_sample=False, eos_token_id=-1)
    on_gpu = options.device == "cuda"
    batching = ContinuousBatchingConfig(use_cuda_graph=on_gpu, max_memory_percent=0.3 if on_gpu else 0.01)
    with model.continuous_batching_context_manager(generation, continuous_batching_config=batching) as manager:

        def generate(prompts, tokens):
            for prompt in prompts:
                manager.add_request(prompt, max_new_tokens=tokens)
            return sum(len(manager.get_result(timeout=120).generated_tokens) for _ in prompts)

        return {name: speed(generate, workload) for name, workload in rows.items()}


def save_random(config, folder, device):
    """Returns the bytes of weights that one token reads."""
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tiny.save(config.model_type, folder, model)
    dense = sum(module.weight.nbytes for module in model.modules() if isinstance(module, torch.nn.Linear))
    experts = [weight for name, weight in model.named_parameters() if ".experts." in name]
    return dense + sum(weight[0].nbytes * config.num_experts_per_tok for weight in experts)


def bandwidth(device, size=1 << 30):
    """Bytes a second that a copy reads and writes, which is less than the nominal figure."""
    source, target = torch.ones(2, size, dtype=torch.uint8, device=device)

    def seconds(copies):
        began = time.perf_counter()
        for _ in range(copies):
            target.copy_(source)
        target[0].item()  # Waits for the device.
        return (time.perf_counter() - began) / copies

    return 2 * size / min(seconds(20) for _ in range(3))


def freeing(function, *arguments):
    """Call the function, and then free the device's memory for the next measurement."""
    try:
        return function(*arguments)
    finally:
        gc.collect()
        torch.cuda.empty_cache()


def compare(config, device, rows, limit):
    """The runner's name, and a line of the table for each workload. `limit` is the bandwidth."""
    with tempfile.TemporaryDirectory() as folder:
        read = freeing(save_random, config, folder, device)
        longest = max(max(each.prompts) + each.new_tokens + 1 for each in rows.values())
        options = EngineOptions(model=folder, device=device, draft_tokens=0, context_length=longest)
        (ours, runner), served = freeing(our_speeds, options, rows), served_speeds(options, rows)
        plain = dict(list(rows.items())[:2])
        try:
            theirs = freeing(their_speeds, options, plain)
        except Exception as error:  # transformers cannot batch every architecture, and our figures stand without it.
            print(f"transformers failed: {error!r:.200}", file=sys.stderr)
            theirs = {}
    share = {next(iter(rows)): f"{next(iter(ours.values())) * read / limit:.0%}"}
    peer = {name: [value, ours[name] / value] for name, value in theirs.items()}
    return runner, [[name, ours[name], served[name], *peer.get(name, ["", ""]), share.get(name, "")] for name in rows]


def main():
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU.")
    limit = freeing(bandwidth, "cuda")
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}: a copy moves {limit / 1e9:,.0f} GB/s")
    header = ["workload", "tokens/s", "through HTTP", "transformers", "ratio", "of the bandwidth limit"]
    for name in os.environ.get("MODELS", "").split() or SHAPES:
        runner, lines = compare(SHAPES[name], "cuda", workloads(), limit)
        print_table(f"{name}, bfloat16, on the {runner} runner", header, lines)


if __name__ == "__main__":
    main()
