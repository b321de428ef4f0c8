PYTHON ?= python3
VENV ?= .venv
OUT ?= results
BIN := $(VENV)/bin
ENVIRONMENT := $(VENV)/.installed

.PHONY: run lab test quick lint bench notebooks

# All five notebooks. Pass options as in: make run ARGS="guidance -p seed 1"
run: $(ENVIRONMENT)
	$(BIN)/analysis run $(ARGS) --out "$(OUT)"

lab: $(ENVIRONMENT)
	$(BIN)/jupyter lab notebooks

# nbval works on copies, because a notebook saves its result in the folder where it runs.
test: $(ENVIRONMENT)
	$(BIN)/pytest
	rm -rf build/nbval
	$(BIN)/analysis copy build/nbval
	$(BIN)/pytest --nbval-lax --nbval-current-env build/nbval

quick: $(ENVIRONMENT)
	$(BIN)/pytest -m "not slow"

lint: $(ENVIRONMENT)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(ENVIRONMENT)
	$(BIN)/python -m tests.benchmarks.geometry
	$(BIN)/python -m tests.benchmarks.partition
	$(BIN)/python -m tests.benchmarks.guidance
	$(BIN)/python -m tests.benchmarks.features
	$(BIN)/python -m tests.benchmarks.gradients

# Refresh the outputs that are committed with the notebooks.
notebooks: $(ENVIRONMENT)
	ANALYSIS_PROGRESS=0 $(BIN)/jupyter execute --inplace notebooks/*.ipynb

$(ENVIRONMENT): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -e ".[test]"
	touch $@
