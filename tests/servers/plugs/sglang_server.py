"""Starts SGLang with scripted logits in place of the forward pass. Its grammar's mask picks among them.

SGLang has no plugin for this, so these are patches, and a new release may need them adjusted.
"""

import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import torch
from msgspec import structs
from player_link import Metronome, scripted_logits, send
from transformers.utils import is_torchvision_available

CONSTRAINTS = ("json_schema", "regex", "ebnf", "structural_tag")
RECITALS = {}


class AbsentPackages:
    """Imports a mock for the packages that need a GPU."""

    def find_spec(self, name, path=None, target=None):
        absent = name.partition(".")[0] in ("sgl_kernel", "torchvision")
        return ModuleSpec(name, self, is_package=True) if absent else None

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


is_torchvision_available()  # transformers remembers this answer, and so never uses the mock.
sys.meta_path.append(AbsentPackages())
sys.modules["sglang.srt.multimodal.exact_gpu_image_preprocess"] = MagicMock()


def begin(request):
    sampling = structs.asdict(request.sampling_params)
    constraint = {name: value for name in CONSTRAINTS if (value := sampling.pop(name))}
    prompt = list(request.origin_input_ids)
    RECITALS[request.rid] = send("begin", request.rid, prompt=prompt, sampling=sampling, constraint=constraint or None)


def writes(request):
    """Before the choices of `n > 1`, SGLang runs their prompt alone, to cache it."""
    return request.sampling_params.max_new_tokens != 0


def logits_of(request, vocabulary_size):
    if not writes(request):
        return torch.zeros(vocabulary_size)
    logits = scripted_logits(request.rid, vocabulary_size)
    return torch.zeros(vocabulary_size) if logits is None else logits


def run_scheduler(*arguments, **options):
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.layers.sampler import Sampler
    from sglang.srt.managers.scheduler import run_scheduler_process
    from sglang.srt.managers.tp_worker import TpModelWorker
    from sglang.srt.model_executor.model_runner import ModelRunner, ModelRunnerOutput

    real_step, real_sample, metronome = TpModelWorker.forward_batch_generation, ModelRunner.sample, Metronome()

    def run(logits, sample, *arguments, **options):
        output = ModelRunnerOutput(LogitsProcessorOutput(next_token_logits=logits), can_run_graph=False)
        ModelRunner.forward, ModelRunner.sample = lambda *_, **__: output, sample
        return real_step(*arguments, **options)

    def step(worker, batch, *arguments, **options):
        for request in batch.reqs:
            if writes(request) and not request.output_ids:
                begin(request)
        if all(RECITALS.get(request.rid) for request in batch.reqs):
            tokens = torch.tensor([RECITALS[request.rid][len(request.output_ids)] for request in batch.reqs])
            metronome.wait()
            return run(torch.zeros(len(tokens), 1), lambda *_, **__: tokens, worker, batch, *arguments, **options)
        rows = [logits_of(request, worker.model_config.vocab_size) for request in batch.reqs]
        result = run(torch.stack(rows), real_sample, worker, batch, *arguments, **options)
        for request, token in zip(batch.reqs, result.next_token_ids.tolist(), strict=True):
            if writes(request):
                send("wrote", request.rid, token=token)
        return result

    TpModelWorker.forward_batch_generation = step
    # The real draw needs sgl_kernel once a request has a seed.
    Sampler._sample_from_probs = lambda _, probabilities, *__, **___: (probabilities.argmax(-1).int(), None)
    return run_scheduler_process(*arguments, **options)


if __name__ == "__main__":
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.server_args import prepare_server_args

    settings = prepare_server_args(sys.argv[1:])
    settings.resolve_once()
    launch_server(settings, run_scheduler_process_func=run_scheduler)
