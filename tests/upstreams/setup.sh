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
