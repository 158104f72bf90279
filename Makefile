PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST := $(VENV)-oldest
TRAINERS := $(VENV)-trainers
VERL := $(VENV)-verl
PYTEST_FLAGS ?= -q -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-quick test-trainers test-verl test-verl-engine test-oldest-quick lint peers test-versions test-install

demo: $(VENV)/.demo
	$(BIN)/grpo-ops demo

test: $(VENV)/.dev
	$(BIN)/pytest $(PYTEST_FLAGS)

test-quick: $(VENV)/.dev
	$(BIN)/pytest $(PYTEST_FLAGS) -m "not slow"

# Other trainers' own functions on a compiled model. Their requirements would replace torch, transformers and TRL.
test-trainers: $(TRAINERS)/.installed
	$(BIN)/pytest $(PYTEST_FLAGS) tests/trainers --trainers $(TRAINERS)

$(TRAINERS)/.installed: tests/trainers/releases.txt | $(VENV)/.dev
	rm -rf $(TRAINERS)
	grep -v '^#' $< | while read -r release; do \
		FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE $(BIN)/python -m pip install --quiet \
		--no-deps --no-compile --no-build-isolation --ignore-requires-python --target "$(TRAINERS)/$$release" "$$release" \
		|| exit 1; done
	touch $@

# verl itself, with the versions that it pins: its engine on two ranks, and then its whole trainer under Ray.
test-verl: test-verl-engine
	$(VERL)/bin/pytest -q tests/verl/test_trainer.py

test-verl-engine: $(VERL)/.installed
	$(VERL)/bin/pytest -q tests/verl/test_engine.py

$(VERL)/.installed: pyproject.toml tests/verl/requirements.txt
	$(PYTHON) -m venv $(VERL)
	$(VERL)/bin/python -m pip install --quiet --no-compile --requirement tests/verl/requirements.txt --editable .
	touch $@

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# All tests on the oldest supported versions, in an environment of their own, and then on the newest.
test-versions: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest $(PYTEST_FLAGS)
	$(MAKE) test

test-oldest-quick: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest $(PYTEST_FLAGS) -m "not slow" tests/kernels tests/sharing

$(OLDEST)/.installed: pyproject.toml tests/oldest.txt
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet --constraint tests/oldest.txt --editable '.[dev]'
	touch $@

# Installs the last commit as a wheel and from a git URL, outside the checkout, and runs the commands there.
test-install:
	PYTHON=$(PYTHON) tests/install.sh

# Only the benchmarks use these. Their own requirements would replace torch, transformers and TRL.
peers: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --no-deps liger-kernel==0.8.7 'unsloth-zoo==2026.10.*'

# The tests run on the newest releases, whatever was installed before. A pip that is held to older ones says so.
$(VENV)/.dev: pyproject.toml tests/requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --requirement tests/requirements.txt --editable '.[dev]'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One marker file for each extra that has been installed.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
