"""The bundled engine on a GPU, beside transformers' continuous batching and the limit that memory bandwidth sets.

Weights are random, in the shapes of real models, so no network is needed. Both sides run in this process, with no HTTP
and no drafts, and the prompt's time is included.
"""

import gc
import sys
import time

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig, LlamaConfig

from engine_adapter.local.engine import Engine
from engine_adapter.local.loading import backend_for
from engine_adapter.local.pages import pages_for
from engine_adapter.local.runners import probe
from engine_adapter.local.runners.general import GeneralRunner
from engine_adapter.local.runners.linear import joined
from engine_adapter.local.runners.paged import PagedRunner
from tests.bench.table import print_table
from tests.engine_adapter.local import tiny

COMMON = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
SHAPES = {
    "1B": LlamaConfig(
        hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, tie_word_embeddings=True, **COMMON
    ),
    "8B": LlamaConfig(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, **COMMON),
}
STREAMS = (1, 64)
PROMPT_TOKENS, NEW_TOKENS = 64, 256


def speeds(generate, new_tokens):
    """Tokens a second for each number of streams, after a short run of the same size to warm up."""
    results = []
    for streams in STREAMS:
        for seed, count in enumerate((8, new_tokens)):
            prompts = [tiny.prompt(PROMPT_TOKENS, 1000 * streams + 100 * seed + index) for index in range(streams)]
            start = time.perf_counter()
            assert generate(prompts, count) == streams * count
        results.append(streams * new_tokens / (time.perf_counter() - start))
    return results


def their_speeds(model, new_tokens):
    generation = GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=new_tokens)
    batching = ContinuousBatchingConfig(use_cuda_graph=model.device.type == "cuda", max_memory_percent=0.3)
    with model.continuous_batching_context_manager(generation, continuous_batching_config=batching) as manager:

        def generate(prompts, count):
            for prompt in prompts:
                manager.add_request(prompt, max_new_tokens=count)
            return sum(len(manager.get_result(timeout=120).generated_tokens) for _ in prompts)

        return speeds(generate, new_tokens)


def our_speeds(model, new_tokens):
    tokens = probe.probe_tokens(tiny.prompt(probe.LENGTH))
    expected = probe.expect(GeneralRunner(model), tokens)
    runner = PagedRunner(model, backend_for(model.device), joined)
    probe.check(runner, tokens, expected)
    pages = max(STREAMS) * pages_for(PROMPT_TOKENS + new_tokens)
    runner.allocate(pages, max(STREAMS))
    runner.warm_up()
    engine = Engine(runner, pages, max(STREAMS))
    return speeds(lambda prompts, count: sum(map(len, tiny.complete(engine, prompts, count))), new_tokens)


def compare(config, device, new_tokens):
    """Our speeds, transformers' speeds, and the bytes of weights that a step reads."""
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    read = sum(module.weight.nbytes for module in model.modules() if isinstance(module, torch.nn.Linear))
    theirs = their_speeds(model, new_tokens)  # First, because the paged runner changes the model.
    gc.collect()
    torch.cuda.empty_cache()
    return our_speeds(model, new_tokens), theirs, read


def main():
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU.")
    gpu, rows = torch.cuda.get_device_properties(0), []
    bandwidth = 2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8
    for name, config in SHAPES.items():
        ours, theirs, read = compare(config, "cuda", NEW_TOKENS)
        for streams, our, their in zip(STREAMS, ours, theirs, strict=True):
            rows.append([name, streams, our, their, our / their, f"{our / streams * read / bandwidth:.0%}"])
    header = ["model", "streams", "our tokens/s", "transformers tokens/s", "ratio", "of the bandwidth limit"]
    print_table(f"{gpu.name}, bfloat16, {NEW_TOKENS} new tokens", header, rows)


if __name__ == "__main__":
    main()
