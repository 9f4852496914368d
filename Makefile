PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NEWEST_PYTHON ?= python3.14
WORKERS ?= auto

.PHONY: demo test test-newest check docs

demo: $(VENV)/installed
	$(BIN)/forerun predict examples/resnet50.onnx --on h100-sxm

# Tests that need an extra are skipped without it.
test: $(VENV)/installed-dev
	$(BIN)/pytest -q -n $(WORKERS) --dist loadfile

# With no extra but ONNX Runtime, and without the browser and the linters. The property tests are left out:
# they check algorithms, and the tests by example run the same code.
test-newest:
	$(NEWEST_PYTHON) -m venv build/newest
	build/newest/bin/pip install --quiet --no-compile --editable '.[onnxruntime]' filelock hatchling hypothesis pytest pytest-timeout pytest-xdist
	build/newest/bin/pytest -q -n $(WORKERS) --dist loadfile -m "not hypothesis"

check: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Generates the reference, pastes in what the manual's commands print, and builds the site into build/site.
docs: $(VENV)/installed-dev
	$(BIN)/pip install --quiet --editable '.[torch]'
	$(BIN)/python -m scripts.manual
	$(BIN)/mkdocs build

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/installed
