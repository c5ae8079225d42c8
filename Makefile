# Each target creates the environment that it needs. PYTEST passes options: make test PYTEST="-k sparse"
PYTHON ?= python3
VENV ?= .venv
PYTEST ?= -n auto --maxprocesses 8 --dist worksteal
BIN := $(VENV)/bin
# Compiling all of torch and jax to bytecode would take longer than installing them.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --editable

.PHONY: demo test test-torch gpu lint driver
.NOTPARALLEL:

demo: $(VENV)/has-demo driver
	$(BIN)/symopt demo
	$(BIN)/python examples/book/recognize_digits.py

# Idle threads of torch and NumPy would otherwise spin, on cores that other workers need.
test: $(VENV)/has-test driver
	OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest $(PYTEST)

# The tests of symopt.torch on the oldest torch that it accepts, and on the newest. Each gets an
# environment of its own. To choose pip's source of torch, set PIP_EXTRA_INDEX_URL.
test-torch: test-torch-oldest test-torch-newest

test-torch-oldest: TORCH = torch==2.6.0
test-torch-newest: TORCH = --upgrade torch
test-torch-%:
	test -d build/torch-$* || $(PYTHON) -m venv build/torch-$*
	build/torch-$*/bin/python -m pip install --quiet --no-compile --editable . $(TORCH) \
	  accelerate hypothesis pytest pytest-xdist pytorch-optimizer
	OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 \
	  build/torch-$*/bin/python -m pytest tests/torch_front $(PYTEST)

# On a machine with a GPU. It installs nothing, and so needs no network: PYTHON must already have
# symopt's test extra, with a build of torch for that GPU.
gpu:
	$(PYTHON) -m pytest tests/gpu --gpu $(PYTEST)
	$(PYTHON) -m benchmarks --device triton

lint: $(VENV)/has-test $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# PoCL's wheel is for x86-64 Linux and needs a linker. Where OpenCL does not work on the CPU, root
# gets the distribution's packages; for anyone else the doctor prints the command that installs them.
driver: $(VENV)/has-symopt
	@SYMOPT_DEVICE=cpu $(BIN)/symopt doctor >/dev/null 2>&1 || { \
	  if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
	    apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
	      apt-get install -y -qq --no-install-recommends pocl-opencl-icd gcc libc6-dev; \
	  fi; \
	  $(BIN)/symopt doctor; }

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("symopt needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-symopt: pyproject.toml | $(BIN)/pip
	$(INSTALL) .
	@touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) ".[$*]"
	@touch $@ $(VENV)/has-symopt
