PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

PYTHONS ?= python3.11 python3.13
STACK := build/gpu-stack
STACK_PYTHON ?= python3.12

.PHONY: demo test test-quick test-gpu-stack lint format bench bench-cliffs bench-gpu notebooks
.PHONY: sweep test-arm soak weaken check-install coefficients chart ops-page

# pip would byte-compile on one core. As it does, we pass over files for other Pythons.
$(READY): requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -r requirements-dev.txt
	$(BIN)/python -m compileall -qq -j 0 .venv/lib || true
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

demo: $(READY)
	$(BIN)/python -m reprosum demo

# Two workers share two cores, so OpenMP's threads must not spin while they wait.
PYTEST := GOMP_SPINCOUNT=300 $(BIN)/python -m pytest -q -n 2 --dist loadfile

test: $(READY)
	$(PYTEST) --no-loadscope-reorder -m "not soak" $(ARGS)

# All but the emulator, other processes and the long sweeps.
test-quick: $(READY)
	$(PYTEST) -m "not slow and not soak" --hypothesis-profile=quick $(ARGS)

# The versions on today's GPU machines, which need no GPU to compile and emulate. It takes 7 GB.
test-gpu-stack:
	$(STACK_PYTHON) -m venv $(STACK)
	$(STACK)/bin/pip install --quiet -r requirements-gpu-stack.txt
	NUMBA_CACHE_DIR=$(STACK)/cache $(STACK)/bin/python -m reprosum selftest
	NUMBA_CACHE_DIR=$(STACK)/cache $(STACK)/bin/python -m pytest -q -n 2 --dist loadfile tests/cuda \
		tests/torch/test_traces.py tests/torch/test_global_batch.py tests/torch/test_batch_uses.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# Where they are set, these two variables slow NumPy's BLAS.
RACE := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE OMP_NUM_THREADS=2 $(BIN)/python -m

bench: $(READY)
	$(RACE) benchmarks $(ARGS)

bench-cliffs: $(READY)
	$(RACE) benchmarks.cliffs $(ARGS)

# .venv has no CUDA torch, so this runs in the machine's own Python. docs/cuda.md lists its needs.
bench-gpu:
	$(PYTHON) -m tools.gpu_check $(ARGS)

# Every float32 input of the correctly rounded functions. It takes about ten minutes.
sweep: $(READY)
	$(BIN)/python -m tools.sweep $(ARGS)

# The stored hashes on emulated Arm. It needs Debian's qemu-user, and fetches the rest.
test-arm:
	PYTHON=$(PYTHON) tools/selftest_on_arm.sh build/arm

soak: $(READY)
	$(PYTEST) -m soak
	$(BIN)/python -m tools.soak $(ARGS)

# Weakens each error bound in turn, and checks that a test notices.
weaken: $(READY)
	$(BIN)/python -m tools.weaken $(ARGS)

check-install:
	tools/check_install.sh $(PYTHONS)

coefficients: $(READY)
	$(BIN)/python -m tools.coefficients > .venv/coefficients.py
	mv .venv/coefficients.py reprosum/_core/elementwise/coefficients.py

chart: $(READY)
	$(BIN)/python -m tools.chart

ops-page: $(READY)
	$(BIN)/python -m tools.ops_page > docs/ops.md

notebooks: $(READY)
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter execute --inplace notebooks/*.ipynb
