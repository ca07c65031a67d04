PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
WORKERS ?= 2
# A file's tests stay on one worker, since they share fixtures. tests/tiers.py puts the longest files first.
PYTEST := $(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder

# The tests start hundreds of interpreters, and each would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install browser tools demo lint test-quick test test-full constraints

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("idit-hoi needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@

# For the pages' tests: the Chromium on PATH, else Debian's in a container, else Playwright's.
browser: install
	@command -v chromium >/dev/null || { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -qq chromium >/dev/null; } \
		|| $(BIN)/playwright install chromium

# For the tests of cluster/, which are skipped without them.
tools: install
	@{ command -v kustomize && command -v shellcheck; } >/dev/null || [ -d .venv/tools ] || ! command -v micromamba >/dev/null \
		|| micromamba create --quiet --yes --prefix $(CURDIR)/.venv/tools --channel conda-forge kustomize=5.8.1 shellcheck=0.11.0

demo: install
	$(BIN)/hoi demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# No Ray, download or browser.
test-quick: install
	$(PYTEST) -m 'not slow and not full'

test: lint browser tools
	$(PYTEST) -m 'not full' --durations 15

test-full: lint browser tools
	$(PYTEST) --durations 30

# Pins what is installed now. Upgrade a package in .venv, run the tests, then run this.
constraints:
	$(BIN)/pip freeze --exclude-editable > constraints.txt
