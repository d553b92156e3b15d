PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: train test lint

train: $(INSTALLED)
	$(BIN)/pinglab train loop-on --epochs 3

test: $(INSTALLED)
	$(BIN)/pytest -n auto --maxprocesses 4

# build_backend.py restores the links through which mypy and import-linter find the whole package.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python scripts/build_backend.py
	$(BIN)/mypy -p pinglab
	$(BIN)/lint-imports

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[dev]"
	touch $@
