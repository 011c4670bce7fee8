"""Which sequence holds which part of the KV cache. This is only bookkeeping: the runners own the tensors."""
