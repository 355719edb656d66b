PYTHON ?= python3
CORES ?= 2
BIN := .venv/bin
PYTHON_VERSION := $(shell cat .python-version)
INTERPRETER := $(BIN)/python$(PYTHON_VERSION)
LOCAL_UV := .uv/bin/uv
UV ?= $(or $(shell cd / && uv --version >/dev/null 2>&1 && command -v uv),$(LOCAL_UV))
INSTALLED := .venv/.installed
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(CORES) --dist loadfile
BENCH := $(BIN)/python -m benchmarks $(if $(PEER),--peer "$(PEER)") $(if $(EVALUATOR),--evaluator "$(EVALUATOR)")

.PHONY: demo lock test test-slow check bench bench-stages gpu docs

demo: $(INSTALLED)
	@$(BIN)/vqaflow run --cores $(CORES)

test: $(INSTALLED)
	$(PYTEST) -m "not slow and not gpu"

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

check: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy
	$(BIN)/snakefmt --check Snakefile rules workflow/*.smk
	$(BIN)/python .ci/lint_workflow.py
	$(BIN)/python -m tests.stored.lock --check

lock: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.stored.lock

bench: $(INSTALLED)
	$(BENCH)

bench-stages: $(INSTALLED)
	$(BENCH) stages --out results/benchmarks-stages.csv

gpu: $(INSTALLED)
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'There is no GPU.'"
	$(BIN)/python -m pytest tests/gpu/test_gpu.py
	$(BENCH)

docs: $(INSTALLED)
	$(BIN)/python docs/describe_settings.py > docs/settings.md

$(INSTALLED): pyproject.toml constraints.txt $(INTERPRETER) | $(UV)
	@echo "Installing vqaflow into .venv"
	@$(UV) pip install --quiet --python $(INTERPRETER) --compile-bytecode --constraint constraints.txt --editable ".[dev]"
	@touch $@

# uv finds the Python of .python-version, or downloads it. A .venv of another version is moved aside.
$(INTERPRETER): | $(UV)
	@$(UV) python find --quiet --system $(PYTHON_VERSION) >/dev/null 2>&1 \
		|| $(UV) python install --quiet --no-bin $(PYTHON_VERSION) 2>/dev/null \
		|| { echo "Python $(PYTHON_VERSION) was not found, and could not be downloaded. Install it, put python$(PYTHON_VERSION) on PATH, and run make again." >&2; exit 1; }
	@if [ -e .venv ]; then rm -rf .venv-previous; mv .venv .venv-previous; echo "Moved .venv, which lacks Python $(PYTHON_VERSION), to .venv-previous"; fi
	@$(UV) venv --quiet --seed --python $(PYTHON_VERSION) .venv

# From /, because in this directory pyenv's python3 follows .python-version, and fails if it lacks that version.
$(LOCAL_UV):
	@(cd / && $(PYTHON) -m venv "$(CURDIR)/.uv") && .uv/bin/python -m pip install --quiet uv \
		|| { echo "uv could not be installed with $(PYTHON). Install it (https://docs.astral.sh/uv), and run make again." >&2; exit 1; }
