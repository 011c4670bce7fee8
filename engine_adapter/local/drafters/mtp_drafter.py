"""Drafts with the checkpoint's multi-token prediction (MTP) head.

At each position the head reads the model's hidden state and the next token, and predicts the token after that. It runs
after every step, with its cache under the model's own page numbers. To draft further it is fed its own output.
"""

from array import array
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from engine_adapter.local.drafters.base import Drafter
from engine_adapter.local.runners.base import Chunk, RunnerOutput
from engine_adapter.local.runners.paged.batch import Batch
from engine_adapter.local.runners.paged.runner import PagedRunner
from engine_adapter.local.sequence import Sequence


class MtpHead(nn.Module):
    """The first MTP layer between the model's own embedding and output head, in the shape that `PagedRunner` runs."""

    def __init__(self, model: Any, heads: Any) -> None:
        """`heads` is transformers' `MtpModel`."""
        super().__init__()
        self.layer: nn.Module = heads.layers[0]
        self.config = heads.config
        self._owner = [model]  # A list hides the model from torch, so that it is not moved or fused with this module.

    def forward(self, batch: Batch) -> RunnerOutput:
        (model,) = self._owner
        positions = batch.positions[None]
        embedded = model.get_input_embeddings()(batch.tokens[None])
        previous = torch.zeros_like(embedded) if batch.hidden is None else batch.hidden[None]
        rotation = model.get_decoder().rotary_emb(embedded, positions)
        hidden = self.layer(embedded, previous, rotation, None, positions, None, batch=batch)[0]
        return RunnerOutput(model.get_output_embeddings()(hidden.index_select(0, batch.keep)), hidden)


class MtpGuess(NamedTuple):
    """The head's next token for one sequence, and its hidden state. Both stay on the device until a draft is wanted."""

    token: Tensor
    hidden: Tensor


class MtpDrafter(Drafter):
    """Drafts with an `MtpHead` on a paged runner of its own."""

    name = "mtp"
    cost = 0.1  # The head is one layer where the model has dozens, plus the output projection.

    def __init__(self, runner: PagedRunner) -> None:
        self._runner = runner
        self._guesses: dict[Sequence, MtpGuess] = {}

    def observe(self, chunks: dict[Sequence, Chunk], output: RunnerOutput) -> None:
        """Run the head over the step's accepted tokens, each paired with the hidden state of the token before it."""
        assert output.hidden is not None
        shifted, states, offset = {}, [], 0
        for sequence, chunk in chunks.items():
            if tokens := sequence.tokens[chunk.start + 1 : sequence.table.computed + 1]:
                shifted[sequence] = Chunk(chunk.table, chunk.start, tokens, min(chunk.rows, 1))
                states.append(output.hidden[offset : offset + len(tokens)])
            offset += len(chunk.tokens)
        if shifted:
            self._guesses = self._guess(shifted, torch.cat(states))

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        guesses = {sequence: self._guesses[sequence] for sequence in wanted if sequence in self._guesses}
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in guesses}
        while guesses:
            chunks = {}
            tokens = torch.stack([guess.token for guess in guesses.values()]).tolist()
            for sequence, token in zip(guesses, tokens, strict=True):
                start = sequence.table.computed + len(drafts[sequence])
                drafts[sequence].append(token)
                if len(drafts[sequence]) < wanted[sequence]:
                    chunks[sequence] = Chunk(sequence.table, start, array("q", [token]), 1)
            guesses = self._guess(chunks, torch.stack([guesses[each].hidden for each in chunks])) if chunks else {}
        return drafts

    def forget(self, sequence: Sequence) -> None:
        self._guesses.pop(sequence, None)

    def _guess(self, chunks: dict[Sequence, Chunk], states: Tensor) -> dict[Sequence, MtpGuess]:
        logits, hidden = self._runner.run(list(chunks.values()), states)
        assert hidden is not None
        # The hidden states are copied, because the next run may write over the runner's output.
        tokens, hidden = iter(logits.argmax(-1)), hidden.clone()
        guesses, end = {}, 0
        for sequence, chunk in chunks.items():
            end += len(chunk.tokens)
            if chunk.rows:
                guesses[sequence] = MtpGuess(next(tokens), hidden[end - 1])
        return guesses
