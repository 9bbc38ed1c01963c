PYTHON ?= python3
VENV ?= .venv
SWIFT_VENV ?= .venv-swift
BIN = $(VENV)/bin

.PHONY: demo test test-all test-lowest test-swift lint reference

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

# ms-swift needs an older TRL than Pentimento does, so the tests call it in an environment of its own.
test-swift: $(VENV)/.installed-dev $(SWIFT_VENV)/.installed
	SWIFT_VENV=$(SWIFT_VENV) OMP_NUM_THREADS=1 $(BIN)/pytest -m heavy tests/finetuning/test_swift.py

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

$(SWIFT_VENV)/.installed: constraints.txt
	$(PYTHON) -m venv $(SWIFT_VENV)
	$(SWIFT_VENV)/bin/pip install --quiet --constraint constraints.txt ms-swift==4.6.0
	touch $@

.venv-lowest/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-lowest
	grep -oE '[a-z0-9_-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' | sort -u > .venv-lowest/constraints.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/constraints.txt --editable ".[test]"
	touch $@
