"""vLLM's worker, with the forward pass and the draw replaced.

It applies the grammar's mask, the temperature and the seed. Top-p, top-k, penalties, bias and `min_tokens` are only
recorded.
"""

from dataclasses import asdict
from functools import cached_property

import numpy as np
import torch
from msgspec import structs
from player_link import Metronome, scripted_logits, send
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase


class Sequence:
    def __init__(self, request):
        self.id, self.sampling = request.req_id, request.sampling_params
        self.tokens = [int(token) for token in request.prompt_token_ids]
        self.random = np.random.default_rng(None if self.sampling.seed is None else abs(self.sampling.seed))
        sampling = structs.asdict(self.sampling)
        constraint = sampling.pop("structured_outputs")
        constraint = constraint and {name: value for name, value in asdict(constraint).items() if value}
        self.recital = send("begin", self.id, prompt=self.tokens, sampling=sampling, constraint=constraint)

    def draw(self, logits, allowed):
        if allowed is not None:
            logits = logits.masked_fill(~allowed, -torch.inf)
        if temperature := self.sampling.temperature:
            logits = logits / temperature + torch.from_numpy(self.random.gumbel(size=len(logits)))
        self.tokens.append(int(logits.argmax()))
        send("wrote", self.id, token=self.tokens[-1])


class Worker(WorkerBase):
    def _nothing(self, *_, **__):
        pass

    load_model = initialize_from_config = take_draft_token_ids = reset_encoder_cache = probe_forward = _nothing

    def init_device(self):
        self.sequences, self.scheduled, self.metronome = {}, {}, Metronome()

    def get_kv_cache_layer_configs(self):
        """Never allocated. With it, the scheduler chunks prompts and counts cached prefixes as usual."""
        layer = AttentionSpec(block_size=16, num_kv_heads=1, head_size=8, dtype=torch.float16)
        return {"layer": FullAttentionManager.layer_config(layer)}

    def get_supported_kv_cache_layouts(self):
        return ["LBHNC"]

    def determine_available_memory(self):
        return 16 << 20

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def get_supported_tasks(self):
        return ("generate",)

    @cached_property
    def real_model(self):
        from real_model import RealModel  # Slow to import, and a script needs none of it.

        return RealModel(self.model_config.model)

    def execute_model(self, step):
        for id in step.finished_req_ids:
            self.sequences.pop(id, None)
        cached = step.scheduled_cached_reqs
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for request in step.scheduled_new_reqs:
            computed[request.req_id] = request.num_computed_tokens
            if request.req_id not in self.sequences:
                self.sequences[request.req_id] = Sequence(request)
        self.scheduled = {id: computed[id] + count for id, count in step.num_scheduled_tokens.items()}
        return None if self.scheduled else EMPTY_MODEL_RUNNER_OUTPUT

    def sample_tokens(self, grammar):
        masks = (
            dict(zip(grammar.structured_output_request_ids, grammar.grammar_bitmask, strict=True)) if grammar else {}
        )
        sequences = [self.sequences[id] for id in self.scheduled]
        if all(sequence.recital for sequence in sequences):
            return self._recite(sequences)
        rows, drawn = [], []
        for sequence in sequences:
            if self.scheduled[sequence.id] < len(sequence.tokens):  # More of its prompt is still to come.
                rows.append(torch.zeros(self.vocab_size))
                drawn.append([])
                continue
            allowed = self._unpacked(masks[sequence.id]) if sequence.id in masks else None
            logits = scripted_logits(sequence.id, self.vocab_size)
            rows.append(self.real_model.logits(sequence.tokens, allowed) if logits is None else logits)
            sequence.draw(rows[-1], allowed)
            drawn.append(sequence.tokens[-1:])
        return ModelRunnerOutput(list(self.scheduled), drawn, _logprobs(sequences, rows))

    def _recite(self, sequences):
        drawn = [[each.recital.pop(0)] if self.scheduled[each.id] >= len(each.tokens) else [] for each in sequences]
        for sequence, tokens in zip(sequences, drawn, strict=True):
            sequence.tokens += tokens
        self.metronome.wait()
        return ModelRunnerOutput(list(self.scheduled), drawn, None)

    def _unpacked(self, bitmask):
        return torch.from_numpy(np.unpackbits(bitmask.view(np.uint8), count=self.vocab_size, bitorder="little")).bool()


def _logprobs(sequences, rows):
    """For each sequence, its last token and then the best ones, or those that it names."""
    named = next(filter(None, (sequence.sampling.logprob_token_ids for sequence in sequences)), None)
    counts = [sequence.sampling.logprobs for sequence in sequences if sequence.sampling.logprobs is not None]
    if not (counts or named):
        return None
    logprobs = torch.stack(rows).log_softmax(-1)
    chosen = torch.tensor([sequence.tokens[-1:] for sequence in sequences])
    others = torch.tensor([named] * len(rows)) if named else logprobs.topk(max(counts)).indices
    ids = torch.cat([chosen, others], dim=1)
    ranks = (logprobs >= logprobs.gather(1, chosen)).sum(1)
    return LogprobsLists(ids.int().numpy(), logprobs.gather(1, ids).numpy(), ranks.numpy())
