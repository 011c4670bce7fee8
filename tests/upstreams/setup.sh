#!/usr/bin/env bash
# Installs the servers that these tests run, and vLLM's and SGLang's request models, apart from the project's environment.
set -euo pipefail
here="$(cd "$(dirname "$0")" && pwd)"
root="$here/../.."
python="$root/.tools/upstreams-python"
packages='import sysconfig; print(sysconfig.get_path("purelib"))'

"$root/tests/servers/setup.sh"
"$root/.ci/install" ollama 'ollama=*=cpu*'

# This environment borrows torch and transformers from the project's.
"$root/.venv/bin/python" -m venv "$python"
"$root/.venv/bin/python" -c "$packages" >"$("$python/bin/python" -c "$packages")/project.pth"
install=("$python/bin/pip" install --quiet --disable-pip-version-check --no-warn-conflicts --no-compile)
"${install[@]}" --requirement "$here/requirements.txt"
# Their own requirements would bring CUDA, and nothing here runs their engines.
"${install[@]}" --no-deps vllm==0.33.0 sglang==0.5.23 xgrammar==0.2.8
