PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-all test-lowest lint reference

demo: $(VENV)/.installed
	$(BIN)/pentimento demo --out out/demo

# The tests use small arrays, on which extra threads only wait for each other.
test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Avalanche and timm need torchvision, which needs another build of PyTorch, so they get their own environment.
test-all: test .venv-all/.installed
	.venv-all/bin/pytest -m heavy

# Every `>=` in pyproject.toml becomes `==`. The oldest PyTorch is a CUDA build of several gigabytes.
test-lowest: .venv-lowest/.installed
	OMP_NUM_THREADS=1 .venv-lowest/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

reference: $(VENV)/.installed-dev
	$(BIN)/python tools/reference.py > docs/reference.md

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

.venv-all/.installed: pyproject.toml constraints-all.txt
	$(PYTHON) -m venv .venv-all
	.venv-all/bin/pip install --quiet --constraint constraints-all.txt \
		--editable ".[avalanche,test]" timm
	touch $@

.venv-lowest/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-lowest
	grep -oE '[a-z0-9-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' | sort -u > .venv-lowest/constraints.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/constraints.txt --editable ".[test]"
	touch $@
