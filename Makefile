# Each target but gpu and gpu-wheels first installs what it needs into .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable

OLDEST_TORCH := $(shell sed -n 's/.*"torch>=\(.*\)".*/\1/p' pyproject.toml)

.PHONY: demo test test-long test-torch lint reference notebooks bench gpu gpu-wheels

demo: .venv/.core
	$(BIN)/python -m fzero.demo

test: .venv/.dev
	$(BIN)/python -m pytest -q

test-long: .venv/.dev .venv/.bench .venv/.ray .venv/.torchao .venv/.mpi
	$(BIN)/python -m pytest -q -m "long and not hypothesis"
	HYPOTHESIS_PROFILE=long $(BIN)/python -m pytest -q -m hypothesis --timeout=0
	$(MAKE) test-torch

# The quick suite on the oldest and the newest torch that pyproject.toml admits. Each downloads several GB.
test-torch: .venv/oldest/.dev .venv/newest/.dev
	.venv/oldest/bin/python -m pytest -q
	.venv/newest/bin/python -m pytest -q

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

reference: .venv/.dev
	$(BIN)/python docs/build_reference.py
	$(BIN)/python docs/build_keys.py

# `jupyter execute --inplace` cannot leave out each cell's timestamps, so this calls nbclient itself.
notebooks: NOTEBOOKS ?= notebooks/*.ipynb
notebooks: .venv/.dev
	for notebook in $(NOTEBOOKS); do \
		echo $$notebook; \
		$(BIN)/python -c "import nbclient, nbformat; nbformat.write(nbclient.execute( \
			nbformat.read('$$notebook', 4), record_timing=False, coalesce_streams=True), '$$notebook')" || exit; \
	done

bench: .venv/.dev .venv/.bench
	$(BIN)/python benchmarks/targets.py
	$(BIN)/python benchmarks/startup.py

# These two use $(PYTHON) as it is, since a machine with a GPU may have no network.
gpu: OUT ?= build/gpu
gpu: DEVICE ?= cuda
gpu:
	$(PYTHON) benchmarks/gpu.py --out='$(OUT)' --device=$(DEVICE) $(PART)

gpu-wheels:
	$(PYTHON) benchmarks/wheels.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	@touch $@

.venv/oldest/.dev: TORCH := torch==$(OLDEST_TORCH)
.venv/newest/.dev: TORCH := torch
.venv/oldest/.dev .venv/newest/.dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	grep -v '^torch=' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet --upgrade --constraint $(@D)/constraints.txt '$(TORCH)' --editable '.[dev]'
	@touch $@

# Without micromamba, the tests need an mpirun on the PATH.
.venv/.mpi: | $(BIN)/python
	if command -v micromamba; then \
		for mpi in openmpi mpich; do micromamba create -qy -p $(CURDIR)/.venv/$$mpi -c conda-forge $$mpi || exit; done; \
	fi
	@touch $@

.venv/.ray: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[ray]'
	@touch $@

# Not in `dev`: once it is installed, transformers imports it in every process.
.venv/.torchao: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[torchao]'
	@touch $@

.venv/.bench: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[bench]'
	@touch $@
