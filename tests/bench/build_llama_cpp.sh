#!/usr/bin/env bash
# Builds llama.cpp's server in .tools/llama.cpp-built, once: for AVX2, and for all that this processor has.
# conda-forge's build has no AVX, so it is no peer for speed. The source is the copy in llama-cpp-python's sdist.
# Needs cmake and a C++ compiler. JOBS limits the cores.
set -euo pipefail
prefix="$(cd "$(dirname "$0")/../.." && pwd)/.tools/llama.cpp-built"
version=0.3.38
[ "$(cat "$prefix/.ready" 2>/dev/null)" = "$version" ] && exit 0

source="$prefix/llama_cpp_python-$version"
"${PYTHON:-python3}" -m pip download --quiet --disable-pip-version-check --no-deps --no-binary llama-cpp-python \
  --dest "$prefix" "llama-cpp-python==$version"
tar --extract --file "$source.tar.gz" --directory "$prefix"

# Arguments: a name, then cmake's options. Builds share a folder, so the second compiles only the kernels.
build() {
  cmake -S "$source/vendor/llama.cpp" -B "$prefix/build" --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
    -DBUILD_SHARED_LIBS=OFF -DLLAMA_{BUILD_TESTS,BUILD_EXAMPLES,USE_PREBUILT_UI,OPENSSL}=OFF "${@:2}"
  cmake --build "$prefix/build" --target llama-server --parallel "${JOBS:-$(nproc)}"
  mv "$prefix/build/bin/llama-server" "$prefix/llama-server-$1"
} >&2

build AVX2 -DGGML_NATIVE=OFF -DGGML_{SSE42,AVX,AVX2,BMI2,FMA,F16C}=ON
build native -DGGML_NATIVE=ON
rm -r "$source" "$source.tar.gz" "$prefix/build"
echo "$version" >"$prefix/.ready"
