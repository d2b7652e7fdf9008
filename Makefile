# Each target makes the virtual environment that it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench bench-clients notebooks
.PHONY: test-examples test-kernels test-pyadjoint test-tensorflow test-dolfinx test-firedrake

demo: .venv/has-tapekit
	$(BIN)/python -m tapekit demo

test: .venv/has-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile

test-examples: .venv/has-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q tests/library_examples

test-kernels: .venv/has-test
	MACHINE_CODE=1 OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4 tests/compile

# pyadjoint's sdist has no tests, so this takes a checkout: make test-pyadjoint CHECKOUT=../pyadjoint
test-pyadjoint: .venv/has-test
	PYTHON="$(CURDIR)/$(BIN)/python" tests/pyadjoint_suite/run "$(CHECKOUT)"

lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/has-bench
	$(BIN)/python -m benchmarks $(TOPICS)

# TensorFlow has an environment of its own, since `make test` shows that nothing needs it.
TF_BIN := $(CURDIR)/.venv-tensorflow/bin

test-tensorflow: .venv-tensorflow/ready
	PATH="$(TF_BIN):$$PATH" python -m pytest -q tests/with_tensorflow

notebooks: .venv-tensorflow/ready
	PATH="$(TF_BIN):$$PATH" python -m pytest -q tests/notebooks

test-dolfinx test-firedrake: test-%:
	tests/clients/run $*

bench-clients:
	tests/clients/run dolfinx bench
	tests/clients/run firedrake bench

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-tapekit: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

.venv-tensorflow/ready: pyproject.toml
	$(PYTHON) -m venv .venv-tensorflow
	"$(TF_BIN)/python" -m pip install --quiet --editable '.[test,tensorflow]'
	touch $@
