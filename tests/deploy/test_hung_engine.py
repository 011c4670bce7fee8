"""The chart's liveness probe, against a real vLLM whose loop is frozen."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.deploy.manifests import DEPLOY, engine_of, pod_of
from tests.servers.launch import launch
from tests.servers.models import JSON_CALLER
from tests.serving import CLIENT


def test_the_probe_fails_only_while_the_engines_loop_hangs():
    probe = engine_of(pod_of((DEPLOY / "sidecar.yaml").read_text()))["livenessProbe"]
    with launch("vllm", JSON_CALLER, VLLM_SERVER_DEV_MODE=1) as server:
        script = probe["exec"]["command"][-1].replace("8000", server.url.rpartition(":")[2])

        def passes():
            return subprocess.run([sys.executable, "-c", script], timeout=probe["timeoutSeconds"]).returncode == 0

        assert passes(), "idle"
        server.play("word " * 200, delay=0.1)
        request = {"prompt": "Hello", "max_tokens": 200, "stream": True}
        with CLIENT.stream("POST", f"{server.url}/v1/completions", json=request) as stream:
            lines = stream.iter_lines()
            assert next(lines)
            assert passes(), "busy"

        (core,) = [pid for pid in server.children() if b"EngineCore" in Path(f"/proc/{pid}/cmdline").read_bytes()]
        os.kill(core, signal.SIGSTOP)
        try:
            assert CLIENT.get(f"{server.url}/health").is_success, "which is why /health is not enough"
            assert not passes()
        finally:
            os.kill(core, signal.SIGCONT)
        assert passes(), "running again"

        assert CLIENT.post(f"{server.url}/pause", timeout=60).is_success
        assert CLIENT.get(f"{server.url}/health_generate").status_code == 503
        assert passes(), "paused on purpose"
