"""The check at start-up: the paged runner must give the logits that the general runner gives.

It takes a short text through each kind of step: a long and a short prefill, a shared page, a draft of which half is
rejected, and plain decoding.
"""

from array import array

import torch
from torch import Tensor

from engine_adapter.local.pages import PAGE, Ids, Table, pages_for
from engine_adapter.local.runners.graphs import SIZES
from engine_adapter.local.runners.paged import PagedRunner
from engine_adapter.local.runners.runner import Chunk, Runner, difference

TEXT = (
    "The lighthouse keeper climbed the stairs at dusk, lit the lamp, and wrote the weather in her book. "
    "The wind came from the west, the sea was calm, and three small boats were on their way home to the harbour. "
)
LENGTH = 36
ROWS = 12


class DisagreementError(Exception):
    pass


def probe_tokens(ids: list[int]) -> Ids:
    return array("q", ((ids or [0]) * LENGTH)[:LENGTH])


@torch.inference_mode()
def expect(reference: Runner, tokens: Ids) -> Tensor:
    return reference.run([Chunk(Table(), 0, tokens, ROWS)]).logits


@torch.inference_mode()
def check(runner: PagedRunner, tokens: Ids, expected: Tensor) -> None:
    span = pages_for(LENGTH)
    # On a GPU, enough copies to be too large for a graph, so that the kernels are also checked as a prefill runs them.
    copies = SIZES[-1] // LENGTH + 1 if runner.device.type == "cuda" else 1
    runner.allocate((copies + 1) * span, copies + 1)
    whole = [Table(pages=array("q", range(copy * span, (copy + 1) * span))[::-1], slot=copy) for copy in range(copies)]
    stepped = Table(pages=whole[0].pages[:1] + array("q", range(copies * span, (copies + 1) * span - 1)), slot=copies)

    def logits(*chunks: Chunk) -> Tensor:
        return runner.run(list(chunks)).logits.clone()

    if runner.cache.stateful:  # A shared page does not bring its state.
        logits(Chunk(stepped, 0, tokens[:PAGE], 1))
    prefill = logits(*(Chunk(table, 0, tokens, ROWS, drafted=1) for table in whole))
    draft = Chunk(stepped, PAGE, tokens[PAGE:-1], ROWS - 1, drafted=4)
    mixed = logits(draft, Chunk(whole[0], LENGTH - 1, tokens[-1:], 1))
    decoded = torch.cat([logits(Chunk(stepped, at, tokens[at : at + 1], 1)) for at in range(LENGTH - 3, LENGTH)])
    for actual, wanted in (prefill, expected.repeat(copies, 1)), (mixed, expected), (decoded, expected[-3:]):
        if not (error := difference(actual, wanted)) <= runner.tolerance:
            raise DisagreementError(f"its logits differ from the general runner's by {error:.1%}")
