PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python tools/with_vulkan.py $(BIN)/python -m pytest \
	--numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-all bytecode lint vendors llm-references test-transformers

demo: .venv/demo
	$(BIN)/python examples/rank_sentences.py

test: .venv/dev bytecode
	$(PYTEST) -m "not exhaustive" $(ARGS)

test-all: .venv/dev bytecode
	$(PYTEST) $(ARGS)

# The tests start over 100 Pythons. Under PYTHONDONTWRITEBYTECODE, each would compile Pumice again.
bytecode: .venv/dev
	$(BIN)/python -m compileall -q src

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# transformers, which exports the models, cannot share an environment with the demo's tokenizers.
vendors: .vendors/venv/installed
	.vendors/venv/bin/python -m tools.vendors $(ARGS)

# Both tools keep what .references/ already has.
llm-references: .vendors/venv/installed
	.vendors/venv/bin/python tools/llm_references.py .references
	.vendors/venv/bin/python -m tools.llm_vocabularies .references

# These need no GPU, so they go without the conftest.py that sets one up.
test-transformers: llm-references
	.vendors/venv/bin/python -m pytest --noconftest tests/llm/text $(ARGS)

.vendors/venv/installed: pyproject.toml
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[vendors]"
	touch $@

# One stamp for each extra that is installed.
.venv/%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
