PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/hwdata demo

test: .venv/installed-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadfile

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/installed-test: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet -e ".[test]"
	touch $@ .venv/installed
