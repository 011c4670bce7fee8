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


class Runners(NamedTuple):
    model: Runner
    mtp: PagedRunner | None = None


def load_runners(folder: Path, options: EngineOptions, probe_tokens: Ids, *, mtp: bool) -> Runners:
    model = load_model(folder, options)
    general = GeneralRunner(model)
    if options.runner == "general":
        return Runners(general)
    try:
        check_config(model)
    except UnfitError as error:
        log.info("Using the general runner for this model: %s.", error)
        return Runners(general)
    try:
        return _paged(model, options, probe_tokens, probe.expect(general, probe_tokens), mtp=mtp)
    except UnfitError as error:
        log.info("Using the general runner for this model: %s.", error)
    except Exception as error:  # Whatever breaks in a kernel or a compiler, the model can still be served.
        log.warning("The paged runner failed its check, so the slower general runner serves: %s", first_line(error))
    # The attempt changed the model, so it is loaded again.
    del model, general
    gc.collect()
    torch.cuda.empty_cache()
    return Runners(GeneralRunner(load_model(folder, options)))


def _paged(model: Any, options: EngineOptions, tokens: Ids, expected: torch.Tensor, *, mtp: bool) -> Runners:
    head = drafter = None
    if mtp and getattr(model.config.get_text_config(), "num_mtp_layers", None):
        with _mtp_is_optional():
            head = MtpHead(model)  # Built from the stock modules, so before they are fused.
    backend, join = backend_for(model.device), choose_join(model, may_widen=options.dtype == "auto")
    runner = PagedRunner(model, backend, join)
    probe.check(runner, tokens, expected)
    if head:
        with _mtp_is_optional():
            drafter = PagedRunner(model, backend, join, head)
    return Runners(runner, drafter)


@contextmanager
def _mtp_is_optional() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Most often, a fine-tuned checkpoint has kept the setting and dropped the weights.
        log.info("Not drafting with the MTP head that the config names: %.120s", first_line(error))


def backend_for(device: torch.device) -> Backend:
    if device.type == "cpu":
        return CpuBackend()
    from engine_adapter.local.kernels.backend import TritonBackend  # Triton comes only with CUDA builds of torch.

    return TritonBackend()
