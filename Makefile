VENV ?= .venv
BIN := $(VENV)/bin
PYTHON_VERSION := $(shell cat .python-version)
CHECK_VERSION := -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(PYTHON_VERSION)")' >/dev/null 2>&1

# Run each candidate on PATH: python3 may be another version, and a pyenv shim can exist but fail.
PYTHON ?= $(shell IFS=:; for name in python$(PYTHON_VERSION) python3 python; do for directory in $$PATH; do \
	"$$directory/$$name" $(CHECK_VERSION) && echo "$$directory/$$name" && exit; done; done)
VALIDATED_PYTHON = $(or $(shell "$(PYTHON)" $(CHECK_VERSION) && echo "$(PYTHON)"),$(error \
	Python $(PYTHON_VERSION) was not found. Install it (`uv python install $(PYTHON_VERSION)` or \
	`pyenv install $(PYTHON_VERSION)`), or pass PYTHON=/path/to/python$(PYTHON_VERSION)))

.PHONY: demo test lint

demo: $(VENV)/.core
	$(BIN)/python examples/falling_ball.py

test: $(VENV)/.test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Rebuild a virtual environment that is incomplete or has another Python version.
ifneq ($(shell test -e $(BIN)/pip && $(BIN)/python $(CHECK_VERSION) && echo valid),valid)
.PHONY: $(VENV)/pyvenv.cfg
endif

$(VENV)/pyvenv.cfg:
	"$(VALIDATED_PYTHON)" -m venv $(if $(wildcard $@),--clear) $(VENV)

$(VENV)/.core: pyproject.toml $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
