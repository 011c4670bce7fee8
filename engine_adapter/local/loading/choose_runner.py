"""Loads a model and chooses its runner. The paged runner serves only if it passes the self-test."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from engine_adapter.local.cache.pages import Ids
from engine_adapter.local.cpu.backend import CpuBackend
from engine_adapter.local.drafters.mtp_drafter import MtpHead
from engine_adapter.local.error_text import first_line
from engine_adapter.local.loading.mtp_weights import find_mtp_head, load_mtp_head
from engine_adapter.local.loading.weights import load_model
from engine_adapter.local.options import EngineOptions
from engine_adapter.local.runners.base import Runner
from engine_adapter.local.runners.general import GeneralRunner
from engine_adapter.local.runners.paged import self_test
from engine_adapter.local.runners.paged.compute_backend import ComputeBackend
from engine_adapter.local.runners.paged.layer_discovery import check_config
from engine_adapter.local.runners.paged.layers import UnsupportedModelError
from engine_adapter.local.runners.paged.linear import choose_linear_factory
from engine_adapter.local.runners.paged.runner import PagedRunner

log = logging.getLogger(__name__)

MTP_UNUSED = "The checkpoint's MTP head goes unused: %.200s"


class LoadedRunners(NamedTuple):
    """The model's runner, and the runner of its MTP head if that is used."""

    model: Runner
    mtp: PagedRunner | None = None


def load_runners(folder: Path, options: EngineOptions, sample_tokens: Ids, *, mtp: bool) -> LoadedRunners:
    """With `mtp`, also load the checkpoint's MTP head if it has one. If the head goes unused, log why."""
    model = load_model(folder, options)
    general = GeneralRunner(model)
    head = find_mtp_head(folder, model.config) if mtp else {}
    if head and (not options.draft_tokens or options.draft_model):
        log.info(MTP_UNUSED, "--draft-model drafts instead." if options.draft_tokens else "--draft-tokens is 0.")
        head = {}
    modified = False
    try:
        if options.runner == "general":
            raise UnsupportedModelError("--runner asks for it")
        check_config(model)
        expected = self_test.expected_logits(general, sample_tokens)
        modified = True
        return _load_paged(model, options, sample_tokens, expected, head)
    except UnsupportedModelError as error:
        log.info("Using the general runner for this model: %s.", error)
    except Exception as error:  # Whatever breaks in a kernel or a compiler, the model can still be served.
        log.warning("The paged runner failed its self-test, so the slower general runner serves: %s", first_line(error))
    if head:
        log.info(MTP_UNUSED, "it needs the paged runner.")
    if modified:  # The paged runner has replaced modules in place, so the model is loaded again.
        del model, general
        gc.collect()
        torch.cuda.empty_cache()
        general = GeneralRunner(load_model(folder, options))
    return LoadedRunners(general)


def _load_paged(
    model: Any, options: EngineOptions, tokens: Ids, expected: torch.Tensor, files: dict[str, Path]
) -> LoadedRunners:
    head = drafter = None
    if files:
        # The head is built from the stock modules, so it is loaded before they are fused.
        with _mtp_is_optional():
            head = MtpHead(model, load_mtp_head(model, files))
    backend = backend_for(model.device)
    make_linear = choose_linear_factory(model, may_upcast=options.dtype == "auto")
    runner = PagedRunner(model, backend, make_linear)
    if options.runner == "eager":
        runner.use_graphs = False
    self_test.check(runner, tokens, expected)
    if head:
        with _mtp_is_optional():
            drafter = PagedRunner(model, backend, make_linear, head)
            drafter.use_graphs = runner.use_graphs
    return LoadedRunners(runner, drafter)


@contextmanager
def _mtp_is_optional() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A head of an unknown layout can fail in any way, and the model works without it.
        log.warning(MTP_UNUSED, first_line(error))


def backend_for(device: torch.device) -> ComputeBackend:
    if device.type == "cpu":
        return CpuBackend()
    from engine_adapter.local.kernels.backend import TritonBackend  # Triton comes only with CUDA builds of torch.

    return TritonBackend()
