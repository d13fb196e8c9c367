# Each target sets up what it needs in .venv. The machine needs Python 3.11+, make and a C++ compiler.
PYTHON ?= python3
BIN := .venv/bin
# Without compiled bytecode, vLLM takes minutes to start.
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --compile-bytecode

.PHONY: demo test test-wide lint format bench

demo: .venv/.package
	$(BIN)/vllm-logits score HuggingFaceTB/SmolLM2-135M-Instruct \
		"The capital of France is Paris, and the capital of Italy is Toronto."

test: lint
	$(BIN)/pytest

test-wide: .venv/.tools
	$(BIN)/pytest -m wide

lint: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror csrc/*
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

format: .venv/.tools
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i csrc/*

bench: .venv/.tools
	$(BIN)/python benchmarks/kernel.py
	$(BIN)/python benchmarks/fallback.py
	$(BIN)/python benchmarks/load.py

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/.package: pyproject.toml CMakeLists.txt $(wildcard csrc/* startup/*.p*) | $(BIN)/uv
	$(INSTALL) --reinstall-package vllm-logits --editable .
	touch $@

.venv/.tools: .venv/.package
	$(INSTALL) --group dev
	touch $@
