PYTHON ?= python3
BIN := .venv/bin
C_SOURCES := $(shell find host builtin_ops -name '*.[ch]')

TORCH ?= torch
CUDA ?= cu13

.PHONY: demo test test-all test-mpi test-cuda test-gpu test-sanitized test-huge fuzz soak lint bench bench-wide

# Installs the checkout in editable form, and again whenever the C or the packaging changes.
.venv/installed: pyproject.toml setup.py host/ophost/build.py $(C_SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

.venv/focal-installed: .venv/installed $(wildcard examples/ophost-focal/*.*)
	$(BIN)/python -m pip install --quiet --force-reinstall --no-deps ./examples/ophost-focal
	touch $@

demo: .venv/focal-installed
	$(BIN)/python examples/train_digits.py

test: .venv/focal-installed
	$(BIN)/pytest -q -n auto

.venv/bridges-installed: .venv/installed $(wildcard plugins/*/pyproject.toml)
	$(BIN)/python -m pip install --quiet '$(TORCH)' -e plugins/ophost-torch -e plugins/ophost-jax
	touch $@

.venv/mpi-installed: .venv/focal-installed plugins/ophost-mpi/pyproject.toml
	$(BIN)/python -m pip install --quiet -e 'plugins/ophost-mpi[dev]'
	touch $@

# Jobs of up to four ranks, all on this machine.
test-mpi: .venv/mpi-installed
	MYPYPATH=plugins/ophost-mpi $(BIN)/mypy -p ophost_mpi
	$(BIN)/pytest -q plugins/ophost-mpi

# Also the plugins' tests and the scaffolds', for which it installs MPICH, PyTorch and JAX.
test-all: test test-cuda test-mpi .venv/bridges-installed
	MYPYPATH=plugins/ophost-torch:plugins/ophost-jax $(BIN)/mypy -p ophost_torch -p ophost_jax
	$(BIN)/pytest -q -n auto plugins/ophost-torch
	$(BIN)/pytest -q -n auto plugins/ophost-jax
	$(BIN)/pytest -q tests/integration

# An environment on top of .venv, so that the plugin and CUDA's packages stay out of other tests.
.venv/%/pyvenv.cfg: | .venv/installed
	$(BIN)/python -m venv $(@D)
	echo "import site; site.addsitedir('$$(echo $(CURDIR)/.venv/lib/*/site-packages)')" \
		> "$$(echo $(@D)/lib/*/site-packages)/ophost.pth"

.venv/cuda/installed: .venv/cuda/pyvenv.cfg plugins/ophost-cuda/pyproject.toml
	$(@D)/bin/python -m pip install --quiet --no-compile -e 'plugins/ophost-cuda[test]'
	touch $@

.venv/gpu/installed: .venv/gpu/pyvenv.cfg plugins/ophost-cuda/pyproject.toml
	$(@D)/bin/python -m pip install --quiet torchvision -e 'plugins/ophost-cuda[$(CUDA)]' \
		-e plugins/ophost-torch
	touch $@

# ophost-cuda with no GPU: its kernels are simulated and compiled.
test-cuda: .venv/cuda/installed
	MYPYPATH=host:builtin_ops:plugins/ophost-cuda $(BIN)/mypy --config-file plugins/ophost-cuda/pyproject.toml
	.venv/cuda/bin/python -m pytest -q -n auto plugins/ophost-cuda

# The same on a GPU, then the benchmark. It looks for one before it downloads anything.
test-gpu:
	@nvidia-smi --list-gpus || { echo 'make test-gpu needs an NVIDIA GPU, and found none'; exit 1; }
	$(MAKE) .venv/gpu/installed
	OPHOST_TEST_GPU=1 $(GPU_RUNNER) .venv/gpu/bin/python -m pytest -q plugins/ophost-cuda
	.venv/gpu/bin/python plugins/ophost-cuda/benchmark.py

# The hostile-input tests again, with numba's bounds checks on and the C under AddressSanitizer.
test-sanitized: .venv/installed
	$(BIN)/python tests/sanitized.py

# Arrays of more than 2**31 elements. Needs 10 GB of memory.
test-huge: .venv/installed
	$(BIN)/pytest -q tests/huge

FUZZ_SECONDS ?= 180

fuzz: .venv/installed
	$(BIN)/python -m pip install --quiet atheris
	for parser in params symbol parameter; do \
		$(BIN)/python tests/fuzz.py $$parser -max_total_time=$(FUZZ_SECONDS) || exit; \
	done

# A million mixed calls from four threads, with forks.
soak: .venv/installed
	$(BIN)/python tests/soak/soak.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Bytecode is compiled first, as an installed package has it.
bench: .venv/installed
	$(BIN)/python -m compileall -q host builtin_ops
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python benchmarks/run.py $(ARGS)
	$(BIN)/python benchmarks/scaling.py

# Every operator, interface and command, briefly. ARGS=--help lists the options.
bench-wide: .venv/installed
	$(BIN)/python -m compileall -q host builtin_ops
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE PYTHONPATH=benchmarks $(BIN)/python -m wide $(ARGS)
