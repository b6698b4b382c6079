# Each target first installs what it needs into .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable

.PHONY: demo test test-long lint reference bench gpu

demo: .venv/.core
	$(BIN)/python -m fzero.demo

test: .venv/.dev
	$(BIN)/python -m pytest -q

test-long: .venv/.dev .venv/.bench .venv/.ray
	$(BIN)/python -m pytest -q -m "long and not hypothesis"
	HYPOTHESIS_PROFILE=long $(BIN)/python -m pytest -q -m hypothesis --timeout=0

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

reference: .venv/.dev
	$(BIN)/python docs/build_reference.py
	$(BIN)/python docs/build_keys.py

bench: .venv/.bench
	$(BIN)/python benchmarks/targets.py

gpu: .venv/.dev
	$(BIN)/python benchmarks/gpu.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	@touch $@

.venv/.ray: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[ray]'
	@touch $@

.venv/.bench: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[bench]'
	@touch $@
