# Each target makes the virtual environment that it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
PLATFORM = $(shell uname -s)-$(shell uname -m)
SOLVING = $(wildcard $(addprefix tests/test_,*solves.py sparse_factors.py fem*.py nonlinear.py eigen*.py))
# A few tests for each library that tapekit depends on.
LIBRARY_TESTS = $(addprefix tests/,test_demo.py test_docstrings.py test_like_numpy.py test_skfem.py \
	test_direct_solves.py test_multigrid_modes.py test_checkpointing.py inverse/test_curves.py \
	views/test_pictures.py compile/test_compiled_solves.py inverse/test_mma.py mpi)

.PHONY: demo test lint docs bench bench-clients notebooks
.PHONY: test-examples test-packages test-kernels test-sparse test-lowest test-pyadjoint test-bridges test-dolfinx test-firedrake

demo: .venv/has-tapekit
	$(BIN)/python -m tapekit demo

test: .venv/has-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile

test-examples: .venv/has-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q tests/library_examples

test-packages: .venv/has-test .venv/has-packages
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q tests/packages

test-kernels: .venv/has-test
	MACHINE_CODE=1 OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4 tests/compile

# pyadjoint's sdist has no tests, so this takes a checkout: make test-pyadjoint CHECKOUT=../pyadjoint
test-pyadjoint: .venv/has-test
	PYTHON="$(CURDIR)/$(BIN)/python" tests/pyadjoint_suite/run "$(CHECKOUT)"

lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy tapekit/numpy.py # Its stub hides it from the first run.

# From scratch, since an incremental build does not repeat its warnings.
docs: .venv/has-docs
	rm -rf build/site build/doctrees
	$(BIN)/python -m sphinx -q --fail-on-warning -c docs/site -d build/doctrees . build/site
	@echo "Open build/site/index.html"

bench: .venv/has-bench
	$(BIN)/python -m benchmarks $(TOPICS)

# So that `make test` stays without the extra `sparse`, this has an environment of its own.
test-sparse: .venv-sparse/ready
	.venv-sparse/bin/python -c "from tapekit.solvers.supernodal import LIBRARIES; \
		assert all(k.is_installed() for k in LIBRARIES[$(if $(filter Linux-x86_64,$(PLATFORM)),0,1):])"
	OMP_NUM_THREADS=2 .venv-sparse/bin/python -m pytest -q $(SOLVING)

# The oldest release of each dependency that pyproject.toml allows, and that has a wheel.
test-lowest: .venv-lowest/ready
	PATH="$(CURDIR)/.venv-lowest/bin:$$PATH" MACHINE_CODE=1 OMP_NUM_THREADS=1 \
		python -m pytest -q -n auto --maxprocesses 4 --dist loadfile $(LIBRARY_TESTS)

# The frameworks have an environment of their own, since `make test` shows that nothing needs them.
BRIDGES_BIN := $(CURDIR)/.venv-bridges/bin

test-bridges: .venv-bridges/ready
	PATH="$(BRIDGES_BIN):$$PATH" python -m pytest -q tests/bridges
	PATH="$(BRIDGES_BIN):$$PATH" python -m pytest -q tests/with_tensorflow

notebooks: .venv-bridges/ready
	PATH="$(BRIDGES_BIN):$$PATH" python -m pytest -q tests/notebooks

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

.venv-lowest/ready: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	.venv-lowest/bin/python -m pip install --quiet uv
	.venv-lowest/bin/python -m uv pip install --quiet --resolution lowest-direct --only-binary :all: \
		--no-binary tapekit --editable '.[fem,amg,sparse,compile,mma,mpi]'
	.venv-lowest/bin/python -m uv pip install --quiet meshio mpich playwright pytest pytest-xdist
	touch $@

.venv-sparse/ready: pyproject.toml
	$(PYTHON) -m venv .venv-sparse
	.venv-sparse/bin/python -m pip install --quiet --editable '.[test,sparse]' 'rslab>=2,<3'
	touch $@

.venv-bridges/ready: pyproject.toml
	$(PYTHON) -m venv .venv-bridges
	"$(BRIDGES_BIN)/python" -m pip install --quiet --editable '.[test,torch,jax,tensorflow]' \
		torch==2.13.0 blackjax numpyro
	touch $@
