"""From a folder to a runner. The paged runner serves only once it has agreed with the general one."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from engine_adapter.local.checkpoint import first_line
from engine_adapter.local.cpu.backend import CpuBackend
from engine_adapter.local.drafters.mtp import MtpHead
from engine_adapter.local.mtp_weights import find_head, load_head
from engine_adapter.local.options import EngineOptions
from engine_adapter.local.pages import Ids
from engine_adapter.local.runners import probe
from engine_adapter.local.runners.backend import Backend
from engine_adapter.local.runners.general import GeneralRunner
from engine_adapter.local.runners.layers import UnfitError
from engine_adapter.local.runners.linear import choose_join
from engine_adapter.local.runners.paged import PagedRunner
from engine_adapter.local.runners.runner import Runner
from engine_adapter.local.runners.survey import check_config
from engine_adapter.local.weights import load_model

log = logging.getLogger(__name__)

UNUSED = "The checkpoint's MTP head goes unused: %.200s"


class Runners(NamedTuple):
    model: Runner
    mtp: PagedRunner | None = None


def load_runners(folder: Path, options: EngineOptions, probe_tokens: Ids, *, mtp: bool) -> Runners:
    """With `mtp`, also for the checkpoint's head if it has one. If that goes unused, a line says why."""
    model = load_model(folder, options)
    general, head = GeneralRunner(model), find_head(folder, model.config) if mtp else {}
    if head and (not options.draft_tokens or options.draft_model):
        log.info(UNUSED, "--draft-model drafts instead." if options.draft_tokens else "--draft-tokens is 0.")
        head = {}
    changed = False
    try:
        if options.runner == "general":
            raise UnfitError("--runner asks for it")
        check_config(model)
        expected, changed = probe.expect(general, probe_tokens), True
        return _paged(model, options, probe_tokens, expected, head)
    except UnfitError as error:
        log.info("Using the general runner for this model: %s.", error)
    except Exception as error:  # Whatever breaks in a kernel or a compiler, the model can still be served.
        log.warning("The paged runner failed its check, so the slower general runner serves: %s", first_line(error))
    if head:
        log.info(UNUSED, "it needs the paged runner.")
    if changed:
        del model, general
        gc.collect()
        torch.cuda.empty_cache()
        general = GeneralRunner(load_model(folder, options))
    return Runners(general)


def _paged(model: Any, options: EngineOptions, tokens: Ids, expected: torch.Tensor, files: dict[str, Path]) -> Runners:
    head = drafter = None
    if files:
        with _mtp_is_optional():
            head = MtpHead(model, load_head(model, files))  # Built from the stock modules, so before they are fused.
    backend, join = backend_for(model.device), choose_join(model, may_widen=options.dtype == "auto")
    runner = PagedRunner(model, backend, join)
    runner.captures &= options.runner != "eager"
    probe.check(runner, tokens, expected)
    if head:
        with _mtp_is_optional():
            drafter = PagedRunner(model, backend, join, head)
            drafter.captures = runner.captures
    return Runners(runner, drafter)


@contextmanager
def _mtp_is_optional() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A head of an unknown layout fails in any way, and the model is whole without it.
        log.warning(UNUSED, first_line(error))


def backend_for(device: torch.device) -> Backend:
    if device.type == "cpu":
        return CpuBackend()
    from engine_adapter.local.kernels.backend import TritonBackend  # Triton comes only with CUDA builds of torch.

    return TritonBackend()
