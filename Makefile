PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint bench

run: .venv/.core
	$(BIN)/python -m cnn_lab experiment=demo

test: .venv/.dev
	$(BIN)/python -m pytest -n 2 $(TESTS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.dev benchmarks/.venv/.ready
	$(BIN)/python benchmarks/training.py --tensorflow benchmarks/.venv/bin/python
	$(BIN)/python benchmarks/backbones.py
	$(BIN)/python benchmarks/busy.py
	$(BIN)/python benchmarks/commands.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@ .venv/.core

# TensorFlow is the speed peer, not a dependency.
benchmarks/.venv/.ready:
	$(PYTHON) -m venv benchmarks/.venv
	benchmarks/.venv/bin/python -m pip install tensorflow-cpu
	touch $@
