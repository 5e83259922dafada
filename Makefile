# WRAP is put before every command that may start Ray, for instance to confine it to a network namespace.
WRAP ?=
PYTHON ?= python3
# uv is several times faster, but reads none of pip's settings, and leaves each module to be compiled at its first import.
INSTALLER ?= pip
BIN := .venv/bin
QUICKSTART_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
TEST_MODELS := $(QUICKSTART_MODEL) google/flan-t5-small openai-community/gpt2 distilbert/distilgpt2
DOWNLOAD := $(BIN)/python tests/download.py
SITE_OF_TORCH := import importlib.metadata as m; torch = m.distribution("torch"); \
	assert tuple(map(int, torch.version.split(".")[:2])) >= (2, 10); print(torch.locate_file(""))

.PHONY: install quickstart test-models test test-slow test-torches lint check-infra gpu-check bench

install: .venv/installed

# A torch that $(PYTHON) already has, as on Colab or in NVIDIA's images, suits that machine: it is kept.
# With uv too, pip installs torch, as its settings may name a build for this machine.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	cp constraints.txt .venv/constraints.txt
	if site=$$($(PYTHON) -c '$(SITE_OF_TORCH)' 2>/dev/null); then \
		echo "$$site" > "$$($(BIN)/python -c 'import site; print(*site.getsitepackages()[:1])')/installed-torch.pth"; \
		sed -i '/^torch==/d' .venv/constraints.txt; \
	fi
ifeq ($(INSTALLER),uv)
	$(BIN)/pip install --quiet --constraint .venv/constraints.txt --no-compile --no-deps uv torch
	$(BIN)/uv pip install --quiet --constraint .venv/constraints.txt --python $(BIN)/python --editable '.[dev]'
else
	$(BIN)/pip install --quiet --constraint .venv/constraints.txt --editable '.[dev]'
endif
	touch $@

# The job has two workers, so a machine with a single GPU runs it with one.
quickstart: install
	$(DOWNLOAD) $(QUICKSTART_MODEL)
	$(WRAP) $(BIN)/orchestrator run jobs/quickstart.yaml \
		$$($(BIN)/python -c 'import torch; print("resources.workers=1" * (torch.cuda.device_count() == 1))')

test-models: install
	$(DOWNLOAD) $(TEST_MODELS)

test: test-models
	$(WRAP) $(BIN)/python -m pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder --durations=40

test-slow: test-models
	$(DOWNLOAD) distilbert/distilbert-base-uncased
	$(WRAP) $(BIN)/python -m pytest -q -m slow --timeout 3600

# The oldest and the newest torch and Python. It needs micromamba, as conda-forge has them without CUDA's gigabytes.
.torches/oldest/installed: PACKAGES := python=3.11 pytorch-cpu=2.10
.torches/oldest/installed: TRITON := triton==3.6.0 'numpy<2.4' # with a newer numpy, its interpreter fails
.torches/newest/installed: PACKAGES := python=3.13 pytorch-cpu
.torches/%/installed: pyproject.toml constraints.txt
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge $(PACKAGES) pip
	sed '/^torch==/d; /^numpy==/d' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/constraints.txt --editable '.[dev]' $(TRITON)
	touch $@

test-torches: test-models .torches/oldest/installed .torches/newest/installed
	$(WRAP) $(BIN)/python -m pytest -q -m slow --timeout 3600 tests/end_to_end/test_torch_versions.py

DATA ?= ../shared/data
bench: test-models
	$(WRAP) $(BIN)/python -m benchmarks.speed $(DATA) $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Skips what lacks its programs: `tofu` with its AWS provider in the same conda environment, and `sshd` as root.
check-infra: install
	$(WRAP) $(BIN)/python -m pytest -q -m slow tests/cluster_files

# Installs nothing: it uses the virtual environment if there is one, and otherwise $(PYTHON).
gpu-check:
	$(WRAP) $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)
