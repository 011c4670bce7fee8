"""The entry point that standin-0.dist-info names. vLLM loads it before vLLM itself can be imported."""


def platform():
    return "vllm_platform.StandInPlatform"
