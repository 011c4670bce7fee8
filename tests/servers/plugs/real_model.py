"""A real model in transformers, for many requests that repeat each other on few cores."""

import copy
from array import array
from os.path import commonprefix

import torch
from cachetools import LRUCache
from transformers import AutoModelForCausalLM, DynamicCache

KEPT_LOGITS = 256


class RealModel:
    def __init__(self, name):
        # Without the processor's own bfloat16, only a model that is too big for float32 is worth emulating it for.
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        if not torch.cpu._is_avx512_bf16_supported() and self.model.num_parameters() < 1e9:
            self.model.float()
        self.best_logits = LRUCache(100_000)
        self.key_values = LRUCache(16)

    def logits(self, tokens, allowed):
        """Only the best are finite, unless the mask `allowed` forbids them all. They are computed once for `tokens`."""
        key = hash(array("i", tokens).tobytes())
        if key not in self.best_logits:
            self.best_logits[key] = self._forward(tuple(tokens)).topk(KEPT_LOGITS)
        values, ids = self.best_logits[key]
        if allowed is not None and not allowed[ids].any():
            return self._forward(tuple(tokens))
        return torch.full([self.model.config.vocab_size], -torch.inf).scatter(0, ids, values)

    @torch.no_grad()
    def _forward(self, tokens):
        cache = self.key_values.pop(tokens[:-1], None)
        if cache is None:
            cache = self._longest_cached_prefix(tokens[:-1])
        new = torch.tensor([tokens[cache.get_seq_length() :]])
        output = self.model(new, past_key_values=cache, use_cache=True, logits_to_keep=1)
        self.key_values[tokens] = cache
        return output.logits[0, -1].float()

    def _longest_cached_prefix(self, tokens):
        prefixes = ((len(commonprefix([tokens, seen])), seen) for seen in self.key_values)  # noqa: RUF071 (not paths)
        shared, source = max(prefixes, default=(0, ()))
        if not shared:
            return DynamicCache(config=self.model.config)
        cache = copy.deepcopy(self.key_values[source])
        if shared < len(source):
            cache.crop(shared - len(source))
        return cache
