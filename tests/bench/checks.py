"""`tokensieve doctor`'s checks with the real Granite, on the real vLLM and llama.cpp with their own parsers on."""

import subprocess

from tests.bench.accuracy import ENGINES, THREADS
from tests.serving import TOKENSIEVE, environment


def main():
    for name in ("vllm", "llama.cpp"):
        with ENGINES[name](OMP_NUM_THREADS=THREADS) as server:
            subprocess.run([TOKENSIEVE, "doctor", "--upstream", server.url], env=environment(), check=True)


if __name__ == "__main__":
    main()
