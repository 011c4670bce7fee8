PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# The GPU targets install nothing. They take PYTHON if it is given, and otherwise .venv if it is set up.
GPU_PYTHON := $(if $(and $(filter file,$(origin PYTHON)),$(wildcard $(READY))),$(BIN)/python,$(PYTHON))
OFFLINE := HF_HUB_OFFLINE=1 PYTHONPATH="$(CURDIR):$$PYTHONPATH"

.PHONY: setup run lint test test-servers test-clients test-upstreams test-deploy test-gpu soak bench bench-gpu has-gpu

setup: $(READY)

$(READY): pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.txt --editable '.[engine,otel]'
	touch $@

run: $(READY)
	$(BIN)/tokensieve serve $(if $(MODEL),--model $(MODEL))

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest

test-clients test-deploy: test-%: $(READY)
	tests/$*/setup.sh
	$(BIN)/pytest tests/$*

test-servers: $(READY)
	tests/servers/setup.sh vllm llama.cpp
	$(BIN)/pytest tests/servers -m 'not slow'

test-upstreams: $(READY)
	tests/upstreams/setup.sh
	$(BIN)/pytest tests/upstreams tests/servers

has-gpu:
	@$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit(f"torch {torch.__version__} finds no GPU.")'

test-gpu: has-gpu
	$(OFFLINE) $(GPU_PYTHON) -m pytest tests/gpu

soak: $(READY)
	$(BIN)/pytest tests/soak

bench: $(READY)
	$(BIN)/python -m tests.bench $(ONLY)

bench-gpu: has-gpu
	$(OFFLINE) $(GPU_PYTHON) -m tests.bench.gpu
