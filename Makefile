PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test bench

demo: $(INSTALLED)
	$(BIN)/edcap-dist run jobs/wine.toml

test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2 --dist loadfile

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.scan
	$(BIN)/python -m benchmarks.trees
	$(BIN)/python -m benchmarks.models
	$(BIN)/python -m benchmarks.networks
	$(BIN)/python -m benchmarks.pruning
	$(BIN)/python -m benchmarks.training

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.version_info[:2] in ((3, 11), (3, 12)) or sys.exit("Needs Python 3.11 or 3.12: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[test,bench]'
	touch $@
