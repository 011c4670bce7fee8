#!/usr/bin/env bash
# Usage: setup.sh [vllm] [sglang] [llama.cpp]   Installs the named servers, or all three, in .tools/, once.
# vLLM and SGLang are their makers' wheels, without the requirements that only a GPU needs.
set -euo pipefail
root="$(cd "$(dirname "$0")/../.." && pwd)"
tools="$root/.tools"
mkdir -p "$tools"
exec 9>"$tools/servers.lock"
flock 9

# Arguments: name, version, a pattern for the requirements to leave out, further packages.
install_wheel() {
  local name=$1 version=$2 left_out=$3 prefix="$tools/$1" torch
  torch=$(grep '^torch==' "$root/requirements.txt")
  local recipe="$* $torch"
  [ "$(cat "$prefix/.ready" 2>/dev/null)" = "$recipe" ] && return

  rm -rf "$prefix"
  "${PYTHON:-python3}" -m venv "$prefix"
  local pip=("$prefix/bin/pip" --quiet --disable-pip-version-check) wheels="$prefix/wheels"
  local install=("$prefix/bin/uv" pip install --quiet --python "$prefix/bin/python")
  "${pip[@]}" install uv
  "${pip[@]}" download --no-deps --dest "$wheels" "$name==$version" "$torch"
  "${install[@]}" --no-deps "$wheels/$name"-*.whl
  sed -n 's/^Requires-Dist: //p' "$prefix"/lib/*/site-packages/"$name-$version".dist-info/METADATA |
    grep -v 'extra ==' | grep -viE "^($left_out)" >"$wheels/requirements.txt"
  # xgrammar asks for triton, which vLLM would then try to use.
  echo 'triton; sys_platform == "never"' >"$wheels/overrides.txt"
  "${install[@]}" --override "$wheels/overrides.txt" --requirement "$wheels/requirements.txt" "$wheels"/torch-*.whl
  [ $# -eq 3 ] || "${install[@]}" --no-deps "${@:4}"
  rm -r "$wheels"
  echo "$recipe" >"$prefix/.ready"
}

[ $# -gt 0 ] || set -- vllm sglang llama.cpp
for server; do
  case $server in
    vllm)
      install_wheel vllm 0.36.0 \
        'torch|PyNv|flashinfer|tilelang|nvidia|nvtx|fastsafe|instanttensor|quack|tokenspeed|humming|numba'
      ;;
    sglang)
      gpu='torch|cuda|flashinfer|tilelang|nvidia-[cm][ua]|nvshmem|quack|humming|numba|sgl-|sglang-kernel|tml-'
      install_wheel sglang 1.0.1 "$gpu|timm|datasets|modelscope|outlines|py-spy|build|av=|decord" dill triton
      ;;
    llama.cpp) "$root/.ci/install" llama.cpp 'llama.cpp=9222=cpu*' ;;
    *)
      echo "There is no server called $server. Name vllm, sglang or llama.cpp." >&2
      exit 2
      ;;
  esac
done
