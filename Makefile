PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all test-wheel lint

demo: .venv/has-test
	$(BIN)/python -m experiments.fit_jl --out=demo
	$(BIN)/python -m experiments.capacity_table --law=demo/fit.json --figures=demo/figures

test: .venv/has-test
	$(BIN)/python -m pytest -n 2 -m "not (hub or peer or slow)"

# What `make test` leaves out: the Hub, the peer libraries and the long runs.
test-all: test .venv/has-peers
	$(BIN)/python -m pytest -n 2 -m "hub or peer or slow"

# Installs the wheel into a new environment, and runs the main job outside the checkout.
test-wheel: | $(BIN)/python
	PYTHON=$(BIN)/python bash .ci/wheel

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: run make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
