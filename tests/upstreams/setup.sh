#!/usr/bin/env bash
# Installs the servers that these tests run, apart from the project's environment.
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
"$python/bin/pip" install --quiet --disable-pip-version-check --requirement "$here/requirements.txt"

# Arguments: a folder in .tools/, then its packages. It is installed once.
install_packages() {
  local prefix="$root/.tools/$1"
  shift
  [ "$(cat "$prefix/.ready" 2>/dev/null)" = "$*" ] && return
  rm -rf "$prefix"
  "${PYTHON:-python3}" -m venv "$prefix"
  "$prefix/bin/pip" install --quiet --disable-pip-version-check uv
  # The tests need neither Dynamo's simulator nor LiteLLM's paid features.
  printf '%s; sys_platform == "never"\n' aisimulate litellm-enterprise >"$prefix/overrides.txt"
  "$prefix/bin/uv" pip install --quiet --compile-bytecode --python "$prefix/bin/python" \
    --override "$prefix/overrides.txt" "$@"
  echo "$*" >"$prefix/.ready"
}

install_packages mlx-lm mlx-lm==0.32.2 'mlx[cpu]==0.32.5'
install_packages litellm 'litellm[proxy]==1.114.3' prometheus-client==0.27.0
install_packages dynamo ai-dynamo==1.6.1
install_packages routers smg==1.13.0 vllm-router==0.1.17
install_packages phoenix arize-phoenix==20.26.1 opentelemetry-sdk==1.45.0
