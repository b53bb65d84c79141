# Every target sets up what it needs in .venv, with JAX's CUDA build if there is an NVIDIA driver.
PYTHON ?= python3
BIN := .venv/bin
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -m1 -oE '^[0-9]+')
OLDEST_CARD := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | tr -d . | grep -E '^[0-9]+$$' | sort -n | head -1)
# CUDA 13 needs driver 580 or later, and compute capability 7.5 or more.
EXTRA := $(if $(DRIVER),$(if $(shell test $(DRIVER) -ge 580 -a $(or $(OLDEST_CARD),0) -ge 75 && echo yes),[cuda],[cuda12]))

.PHONY: demo test test-slow lint format generate

demo: .venv/installed
	$(BIN)/samediff demo $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

# The long ones: every ONNX case, downloaded models, notebooks, killed runs, installing.
test-slow: .venv/installed-dev .venv/tensorflow
	$(BIN)/pytest -m slow $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: .venv/installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# Rewrites the files that are generated from the code.
generate: .venv/installed-dev
	for tool in tools/write_*.py; do PYTHONPATH=. $(BIN)/python $$tool || exit; done
	$(BIN)/python -m tests.test_public_api

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --editable ".$(EXTRA)"
	touch $@

# TensorFlow writes models for the slow tests. It lives apart, so that they cannot import it.
.venv/tensorflow: | .venv/installed
	$(PYTHON) -m venv $@.partial && $@.partial/bin/python -m pip install --quiet tensorflow-cpu tf-keras
	mv $@.partial $@

.venv/installed-dev: .venv/installed
	$(BIN)/python -m pip install --quiet --group dev
	touch $@
