"""Chooses the device that serves, and configures torch for it."""

import logging
import shutil

import torch

from engine_adapter.local.error_text import first_line

log = logging.getLogger(__name__)


def choose_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if name != "auto":
            raise ValueError(f"torch finds no device {name}: {_why_no_cuda()}")
        if shutil.which("nvidia-smi"):
            log.warning("This machine has an NVIDIA driver, but the engine runs on the CPU: %s", _why_no_cuda())
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise ValueError(f"torch finds no device {name}")
    torch.cuda.set_device(index)  # Triton launches on the current device.
    # cuDNN's attention builds a plan for each new length of the keys, which when decoding is each token.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device("cuda", index)


def _why_no_cuda() -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA."
    try:
        torch.cuda.init()
    except RuntimeError as error:  # The error names the cause, such as a driver that is too old.
        return f"torch was built for CUDA {torch.version.cuda}. {first_line(error)}"
    return "no GPU is visible."
