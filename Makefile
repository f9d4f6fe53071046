PYTHON ?= python3
BIN := .venv/bin
BENCHMARKS := scan peak trees models networks pruning width estimates store cluster training gates tables interfaces

.PHONY: demo test bench

demo: .venv/installed-onnx
	$(BIN)/edcap-dist run jobs/wine.toml
	@echo; echo "Open $(CURDIR)/out/wine/report.html in a browser."

test: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m compileall -q edcap_dist
	$(BIN)/pytest --numprocesses 2 --dist loadfile

bench: .venv/installed-bench
	@missed=0; for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || missed=1; done; exit $$missed

# The package with one of its extras.
.venv/installed-%: pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.version_info[:2] in ((3, 11), (3, 12)) or sys.exit("Needs Python 3.11 or 3.12: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@
