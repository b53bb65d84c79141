# Every target sets up what it needs in .venv, with JAX's CUDA build if there is an NVIDIA driver.
PYTHON ?= python3
BIN := .venv/bin
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -m1 -oE '^[0-9]+')
# CUDA 13 needs driver 580 or later.
EXTRA := $(if $(DRIVER),$(if $(shell test $(DRIVER) -ge 580 && echo yes),[cuda],[cuda12]))

.PHONY: demo test lint format

demo: .venv/installed
	$(BIN)/samediff demo $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: .venv/installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --editable ".$(EXTRA)"
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/python -m pip install --quiet --group dev
	touch $@
