"""The self-test at start-up: the paged runner must give the logits that the general runner gives.

It takes a short text through each kind of step: a long and a short prefill, a shared page, a draft of which half is
rejected, and plain decoding.
"""

from array import array

import torch
from torch import Tensor

from engine_adapter.local.cache.pages import PAGE_TOKENS, Ids, PageTable, pages_for
from engine_adapter.local.runners.base import Chunk, Runner, relative_error
from engine_adapter.local.runners.paged.graphs import GRAPH_SIZES
from engine_adapter.local.runners.paged.runner import PagedRunner

TEXT = (
    "The lighthouse keeper climbed the stairs at dusk, lit the lamp, and wrote the weather in her book. "
    "The wind came from the west, the sea was calm, and three small boats were on their way home to the harbour. "
)
TEXT_TOKENS = 36
COMPARED_ROWS = 12


class SelfTestError(Exception):
    """The paged runner's logits differ from the general runner's."""


def sample_tokens(ids: list[int]) -> Ids:
    """Repeat or cut the ids of `TEXT` to the length that the self-test takes."""
    return array("q", ((ids or [0]) * TEXT_TOKENS)[:TEXT_TOKENS])


@torch.inference_mode()
def expected_logits(reference: Runner, tokens: Ids) -> Tensor:
    return reference.run([Chunk(PageTable(), 0, tokens, COMPARED_ROWS)]).logits


@torch.inference_mode()
def check(runner: PagedRunner, tokens: Ids, expected: Tensor) -> None:
    """Raise `SelfTestError` unless the runner gives the expected logits in every kind of step."""
    pages = pages_for(TEXT_TOKENS)
    # On a GPU the text is repeated until it is too large for a graph, so that eager prefill is tested too.
    copies = GRAPH_SIZES[-1] // TEXT_TOKENS + 1 if runner.device.type == "cuda" else 1
    runner.allocate((copies + 1) * pages, copies + 1)
    # `whole` takes the text in one chunk, on pages in reverse order. `stepped` shares its first page, then takes steps.
    whole = [
        PageTable(pages=array("q", range(copy * pages, (copy + 1) * pages))[::-1], state_slot=copy)
        for copy in range(copies)
    ]
    stepped = PageTable(
        pages=whole[0].pages[:1] + array("q", range(copies * pages, (copies + 1) * pages - 1)), state_slot=copies
    )

    def logits(*chunks: Chunk) -> Tensor:
        return runner.run(list(chunks)).logits.clone()

    if runner.cache.stateful:  # A shared page does not bring its recurrent state, so that is computed here.
        logits(Chunk(stepped, 0, tokens[:PAGE_TOKENS], 1))
    prefill = logits(*(Chunk(table, 0, tokens, COMPARED_ROWS, drafted=1) for table in whole))
    draft = Chunk(stepped, PAGE_TOKENS, tokens[PAGE_TOKENS:-1], COMPARED_ROWS - 1, drafted=4)
    mixed = logits(draft, Chunk(whole[0], TEXT_TOKENS - 1, tokens[-1:], 1))
    decoded = torch.cat(
        [logits(Chunk(stepped, at, tokens[at : at + 1], 1)) for at in range(TEXT_TOKENS - 3, TEXT_TOKENS)]
    )
    for actual, wanted in (prefill, expected.repeat(copies, 1)), (mixed, expected), (decoded, expected[-3:]):
        if not (error := relative_error(actual, wanted)) <= runner.tolerance:
            raise SelfTestError(f"its logits differ from the general runner's by {error:.1%}")
