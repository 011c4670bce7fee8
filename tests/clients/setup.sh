#!/usr/bin/env bash
# Installs the agent libraries and coding agents that these tests drive, apart from the project's own environment.
set -euo pipefail
here="$(cd "$(dirname "$0")" && pwd)"
root="$here/../.."
python="$root/.tools/clients-python"
node="$root/.tools/clients-node"

"$root/.venv/bin/python" -m venv "$python"
"$python/bin/pip" install --quiet --disable-pip-version-check --requirement "$here/requirements.txt"

# The AI SDK needs Node.js 22. Without micromamba, the one on the PATH is used.
"$root/.ci/install" nodejs 'nodejs=22'
mkdir -p "$node"
cp "$here/package.json" "$here/drivers/with_ai_sdk.mjs" "$node"  # Node finds packages beside the script
PATH="$root/.tools/nodejs/bin:$PATH" npm install --prefix "$node" --no-package-lock --no-audit --no-fund --loglevel error
