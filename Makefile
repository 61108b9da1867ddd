# `make demo` and `make test` each set up all that they need, in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

# The major version of CUDA that the driver supports, or nothing without a GPU.
DRIVER := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\).*/\1/p')
CUDA := $(if $(DRIVER),$(if $(filter 12,$(DRIVER)),cuda12,cuda13))

.PHONY: demo test lint defaults figures baseline compare

demo: .venv/base
	$(BIN)/autotune run demo --trials 12
	$(BIN)/autotune explain demo_bias_gelu

# There is a test process for each core, so the math libraries' own threads would only compete.
test: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --benchmark-disable

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

defaults: .venv/base
	$(BIN)/python -m autotune.learning.ship results

figures: .venv/base
	$(BIN)/python -m autotune.report.manual results/NVIDIA_H100_80GB_HBM3

BENCHMARKS := $(BIN)/pytest tests/benchmarks --benchmark-quiet -rfE

baseline: .venv/dev
	$(BENCHMARKS) --benchmark-save=baseline

compare: .venv/dev
	$(BENCHMARKS) --benchmark-compare --benchmark-compare-fail=median:3% \
		--junitxml=build/benchmarks.xml

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".$(if $(CUDA),[$(CUDA)])"
	touch $@

.venv/dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable ".[dev,postgresql,$(or $(CUDA),compilers)]"
	$(BIN)/pip install --quiet --no-deps timm  # with torchvision, it would replace PyTorch
	touch $@ .venv/base
