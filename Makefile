PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/demo
	$(BIN)/python examples/rank_sentences.py

test: .venv/dev
	$(BIN)/python tools/with_vulkan.py $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# One stamp for each extra that is installed.
.venv/%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
