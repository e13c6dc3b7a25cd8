# Each target makes the virtual environment and builds the package into it, as needed.
PYTHON ?= python3
VENV ?= .venv
BIN = $(abspath $(VENV))/bin
PYTEST = $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal
BUILD_INPUTS = pyproject.toml CMakeLists.txt aiotbrdma/torch/_plugin.py $(wildcard _native/*/*.*)
C_FILES = $(shell find _native tests examples -name '*.[ch]' -o -name '*.cpp' -o -name '*.cu')
# The tests start many processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

demo: $(VENV)/.with-nothing
	$(BIN)/aiotbrdma bench

test: $(VENV)/.with-test
	$(PYTEST) -m "not slow" $(PYTEST_OPTIONS)

# Adds the sanitizers, the fuzz targets, real models, and transfers that need 10 GiB of memory.
test-all: $(VENV)/.with-test,examples,torch,fuzz
	$(BIN)/pytest $(PYTEST_OPTIONS)

# With the torch that PYTHON has, which an environment of its own borrows and never replaces.
GPU_VENV = build/gpu
test-gpu:
	@$(PYTHON) -c "import torch; exit(not torch.cuda.is_available())" 2>/dev/null || \
		{ echo "$(PYTHON) has no torch that sees a GPU; name one that has, by PYTHON=..."; exit 1; }
	$(MAKE) VENV=$(GPU_VENV) $(GPU_VENV)/.with-test
	$(PYTHON) -c "import torch; print(torch.__file__.rsplit('/', 2)[0])" \
		> $$(echo $(GPU_VENV)/lib/python*/site-packages)/torch.pth
	AIOTBRDMA_TEST_GPU=cuda $(GPU_VENV)/bin/pytest -m gpu $(PYTEST_OPTIONS)
	$(GPU_VENV)/bin/python tests/gpu/compare.py cuda
	$(GPU_VENV)/bin/python examples/gpu_all_reduce/main.py \
		$$($(PYTHON) -c "import torch; print('hip' if torch.version.hip else 'cuda')")

lint: $(VENV)/.with-lint,examples,torch
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python tests/check_private.py
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)

# BENCH names the rows to run, and takes options; see `make bench BENCH=--help`.
bench: $(VENV)/.with-test,bench
	cd tests && $(BIN)/python -m benchmarks $(BENCH)

soak: $(VENV)/.with-test
	AIOTBRDMA_SOAK_SECONDS=300 $(BIN)/pytest -s tests/rails/test_network.py -k random_cuts
	AIOTBRDMA_SOAK_SECONDS=150 $(BIN)/pytest -s tests/rails/test_stream_ends.py -k random_faults
	AIOTBRDMA_SOAK_SECONDS=300 $(BIN)/pytest -s tests/relay/test_jobs.py -k random_cuts

# SEEDS=1000000
simulate:
	$(MAKE) -C tests/native simulate

# SECONDS=600, for each target
fuzz: $(VENV)/.with-fuzz
	$(MAKE) -C tests/native fuzz PYTHON=$(BIN)/python

clean:
	rm -rf $(VENV) build dist

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(filter-out [nothing],[$*])"
	$(BIN)/python tests/write_stub.py
	touch $@

.PHONY: demo test test-all test-gpu lint bench soak simulate fuzz clean
