PYTHON ?= python3
VENV ?= .venv
OUT ?= results
BIN := $(VENV)/bin
# Small networks gain more from a second process than from a second thread.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4
PACKAGE := $(VENV)/.package
ENVIRONMENT := $(VENV)/.installed

.PHONY: run lab test quick lint bench gpu notebooks evidence api

# The five papers' notebooks. Pass options as in: make run ARGS="guidance -p seed 1"
run: $(PACKAGE)
	$(BIN)/analysis run $(ARGS) --out "$(OUT)"

lab: $(PACKAGE)
	$(BIN)/jupyter lab notebooks

# The tests start hundreds of processes, which would each compile the package where Python writes no
# bytecode.
test: $(ENVIRONMENT)
	$(BIN)/python -m compileall -q analysis notebooks/replications
	$(PYTEST) --dist worksteal

quick: $(ENVIRONMENT)
	$(PYTEST) -m "not slow"

lint: $(ENVIRONMENT)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(ENVIRONMENT)
	$(BIN)/python -m tests.benchmarks $(ARGS)

# Tests, benchmarks and headline experiments on a GPU, in eight minutes.
gpu: $(ENVIRONMENT)
	$(BIN)/python -m tests.devices $(ARGS)

# Refresh the outputs that are committed with the notebooks, and the default runs that tests read.
notebooks: $(ENVIRONMENT)
	ANALYSIS_PROGRESS=0 ANALYSIS_BATCH=1 $(BIN)/jupyter execute --inplace notebooks/*.ipynb
	$(BIN)/python -m tests.evidence --default --again

# Rebuild what is out of date of the shipped results, and the docs' tables that come from them.
evidence: $(ENVIRONMENT)
	$(BIN)/python -m tests.evidence $(ARGS)
	$(BIN)/python -m tests.evidence --second-seed $(ARGS)
	$(BIN)/python -m tests.evidence --default $(ARGS)
	$(BIN)/python docs/make_verdicts.py

api: $(ENVIRONMENT)
	$(BIN)/python docs/make_api.py > docs/api.md

$(PACKAGE): pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install -e .
	touch $@

# The package with the tools that test it.
$(ENVIRONMENT): pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install -e ".[test]"
	touch $(PACKAGE) $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
