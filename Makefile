PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
BIN := .venv/bin

.PHONY: install tables test lint test-fast test-slow lab export lock docs

install: .venv/installed

tables: .venv/installed
	$(BIN)/papermill nbs/tables.ipynb

test: lint test-fast

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

test-fast: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

test-slow: .venv/installed
	$(BIN)/pytest -m slow

lab: .venv/installed
	$(BIN)/jupyter lab nbs

# Needs Quarto on the PATH.
docs: .venv/installed
	$(BIN)/python site/build.py

# nbdev does not remove the module of a deleted notebook, so all generated modules are deleted first.
export: .venv/installed
	find difnb -name '*.py' ! -path difnb/__init__.py -delete
	$(BIN)/nbdev-export
	@touch .venv/installed # nbdev rewrites pyproject.toml with the same content

# Only versions are locked, without an index URL or a local version such as +cpu.
lock: .venv/installed
	$(BIN)/pip list --format freeze --exclude difnb --exclude pip | sed 's/+.*//' > requirements.lock

.venv/installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/python .ci/install.py
	touch $@
