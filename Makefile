# Stages run the first python on PATH.
export PATH := $(CURDIR)/.venv/bin:$(PATH)
PYTHON ?= python3
# The index of a CPU-only or older-CUDA build of torch. See the README.
TORCH_INDEX_URL ?=

PYTEST = OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: run test test-fast gpu-check lint lock setup

run: setup
	.venv/bin/dvc repro

test: setup
	$(PYTEST)

test-fast: setup
	$(PYTEST) tests/unit -m "not slow"

gpu-check: setup
	.venv/bin/python -m benchmarks.gpu_check

lint: setup
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

# Pins what .venv holds, after you have upgraded it and run the tests.
lock:
	.venv/bin/pip freeze --exclude-editable > constraints.txt

setup: .venv/ok

.venv/ok: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
	  echo "tripmark needs Python 3.11 or later, and $(PYTHON) is $$($(PYTHON) --version 2>&1)." \
	    "Name another, as in: make setup PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv .venv
ifneq ($(TORCH_INDEX_URL),)
	.venv/bin/pip install --no-deps --force-reinstall --index-url "$(TORCH_INDEX_URL)" \
	  $$(grep -E '^(torch|torchvision)==' constraints.txt)
	grep -vE '^(nvidia-|cuda-|triton=)' constraints.txt > .venv/constraints.txt
else
	cp constraints.txt .venv/constraints.txt
endif
	.venv/bin/pip install --constraint .venv/constraints.txt --editable ".[test]"
	touch $@
