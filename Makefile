PYTHON ?= python3
BIN := .venv/bin
BENCHMARKS := scan peak trees diff models networks pruning merging unfinished width estimates sampling audits store cluster training gates overlap serving tables interfaces

# Another torch is a download of gigabytes, so it stays as pinned unless you say, as in TORCH=torch==2.11.
TORCH ?= $(shell grep '^torch==' constraints.txt)
TESTS ?= --numprocesses 2 --dist loadfile

.PHONY: demo test test-lowest bench gpu

demo: .venv/installed-onnx
	$(BIN)/python jobs/demo.py

test: .venv/installed-test .venv-oldest-ray/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m compileall -q edcap_dist
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-lowest: .venv-lowest/installed
	.venv-lowest/bin/pytest $(TESTS)

bench: .venv/installed-bench
	@missed=0; for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || missed=1; done; exit $$missed

# GPU="--parts 1" runs only the next part, which takes under ten minutes.
gpu: .venv/installed-bench,gpu
	$(BIN)/python -m benchmarks.gpu $(GPU)

# The package with one of its extras.
.venv/installed-%: pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.version_info[:2] in ((3, 11), (3, 12)) or sys.exit("Needs Python 3.11 or 3.12: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@

# The oldest supported Ray alone. The tests make a cluster of it and of this environment's other libraries.
.venv-oldest-ray/installed: pyproject.toml | .venv/installed-test
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target $(@D) ray==$$(sed -nE 's/.*"ray\[.*>=([0-9.]+)".*/\1/p' pyproject.toml)
	touch $@

# Every "name>=version" of pyproject.toml at exactly that version.
.venv-lowest/installed: pyproject.toml
	$(PYTHON) -m venv .venv-lowest
	grep -oE '"[a-z][^" ]*>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/; s/^torch==.*/$(TORCH)/' > .venv-lowest/lowest.txt
	.venv-lowest/bin/python -m pip install --quiet --requirement .venv-lowest/lowest.txt --editable '.[test]'
	touch $@
