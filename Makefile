PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: peers demo test lint

demo: $(VENV)/.demo
	$(BIN)/grpo-ops demo

test: $(VENV)/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Only the benchmarks use these. Their own requirements would replace torch, transformers and TRL.
peers: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --no-deps liger-kernel==0.8.7 'unsloth-zoo==2026.10.*'

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One marker file for each extra that has been installed.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
