# Every target sets up what it needs in .venv.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
ARGS ?=
VENV ?= .venv
BIN := $(VENV)/bin
C_SOURCES := $(shell find kernels -name '*.c' -o -name '*.h')
PROTOS := $(shell find proto -name '*.proto')
PROTOC = $(BIN)/python -m grpc_tools.protoc -I proto \
	--plugin=$(BIN)/protoc-gen-mypy --plugin=$(BIN)/protoc-gen-mypy_grpc \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) $(PROTOS)

# Each worker gets a run of neighbouring tests, and an idle one steals from the end of another's. So a module's
# servers and checkpoints are mostly built once, and no long file is left to one worker.
WORKERS ?= logical
PYTEST = $(BIN)/pytest -n $(WORKERS) --maxprocesses 8 --dist worksteal --ignore tests/deploy --ignore tests/packaging

.PHONY: serve test test-all test-packaging lint docs stubs check-stubs

serve: $(VENV)/.installed
	$(BIN)/tokenwire serve $(MODEL) $(ARGS)

test: $(VENV)/.installed-dev
	$(PYTEST) -m 'not slow' $(ARGS)

test-all: $(VENV)/.installed-dev
	$(PYTEST) $(ARGS)

# Installs the last commit into a new environment, as a wheel and by its git URL.
test-packaging: $(VENV)/.installed-dev
	$(BIN)/pytest tests/packaging

lint: $(VENV)/.installed-dev check-stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint proto

docs: $(VENV)/.installed-dev
	$(BIN)/python -m tokenwire.cli.vllm_flags.manual docs/moving-from-vllm.md

stubs:
	$(call PROTOC,.)

check-stubs: $(VENV)/.installed-dev
	@fresh=$$(mktemp -d) && trap 'rm -r $$fresh' EXIT && $(call PROTOC,$$fresh) && \
	for file in $$(cd $$fresh && find . -type f); do \
		cmp -s $$fresh/$$file $$file || { echo "$$file is out of date: run make stubs"; exit 1; }; \
	done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml setup.py constraints.txt $(C_SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml setup.py constraints.txt $(C_SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@ $(VENV)/.installed

-include deploy/deploy.mk
