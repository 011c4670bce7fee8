PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup run lint test test-servers test-clients test-upstreams test-deploy test-gpu soak bench bench-gpu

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

test-gpu: $(READY)
	$(BIN)/pytest tests/gpu

soak: $(READY)
	$(BIN)/pytest tests/soak

bench: $(READY)
	$(BIN)/python -m tests.bench $(ONLY)

bench-gpu: $(READY)
	$(BIN)/python -m tests.bench gpu
