# Python 3.14 where it is installed, since Ray needs it, and otherwise python3. The lookup runs outside the checkout,
# because a version manager refuses every command inside it if the version in .python-version is not installed.
FIND_PYTHON = -c 'import sys; print(sys.executable)' 2>/dev/null
PYTHON ?= $(shell python3.14 $(FIND_PYTHON) || (cd / && python3 $(FIND_PYTHON)) || echo python3)
MODEL ?= openai-community/gpt2
VENV ?= .venv
INSTALL_FLAGS ?= --editable
BIN := $(VENV)/bin
PIP_INSTALL = $(BIN)/pip install --quiet --quiet --upgrade --upgrade-strategy eager $(INSTALL_FLAGS)

.PHONY: run test lint docs
.SILENT:

run: $(VENV)/.installed
	$(BIN)/evenhand audit $(MODEL)

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-dev
	$(BIN)/python docs/generate_stub.py > src/evenhand/__init__.pyi
	$(BIN)/python docs/generate_api.py > docs/api.md

$(BIN)/pip:
	"$(PYTHON)" -c 'import sys; sys.exit(None if sys.version_info >= (3, 14) else "evenhand needs Python 3.14 or later. Run make with PYTHON=PATH.")'
	"$(PYTHON)" -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	echo "Installing evenhand into $(VENV), which takes a few minutes."
	$(PIP_INSTALL) .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	echo "Installing evenhand and its test tools into $(VENV), which takes a few minutes."
	$(PIP_INSTALL) '.[dev]'
	touch $@ $(VENV)/.installed
