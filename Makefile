PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
MESSAGES := batchconv/readers/tensorflow/messages.proto

.PHONY: demo test lint messages

demo: $(VENV)/.installed
	$(BIN)/batchconv run examples/zoo -o out

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n 2 --dist loadfile

lint: $(VENV)/.installed-test $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The generated code must be no newer than the minimum supported protobuf version.
messages:
	$(PYTHON) -m venv $(VENV)/protoc
	$(VENV)/protoc/bin/pip install -q grpcio-tools==1.86.1
	$(VENV)/protoc/bin/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. $(MESSAGES)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[$*]'
	touch $@
