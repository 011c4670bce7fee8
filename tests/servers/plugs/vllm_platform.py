"""A vLLM platform with no device and no kernels. Its worker is the only part of the server that is ours."""

import torch
from vllm.platforms.interface import Platform, PlatformEnum


def _nothing(*_):
    pass


class StandInPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    import_kernels = check_if_supports_dtype = manual_seed_all = update_block_size_for_backend = classmethod(_nothing)
    inference_mode = staticmethod(torch.no_grad)

    @classmethod
    def get_device_name(cls, device_id=0):
        return "cpu"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 8 << 30

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = "vllm_worker.Worker"
        config.scheduler_config.async_scheduling = False
