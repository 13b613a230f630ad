# Each target builds .venv first, so a new machine needs only Python 3.11 or later and make.

PYTHON ?= python3
# For the tests that compare with PyTorch, which skip without it. `make test TORCH=` leaves it out.
TORCH ?= torch==2.13.0

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: check test lint bench clean

check: .venv/.base
	$(BIN)/adcc gradcheck --eps 1e-8 kernels

test: .venv/.dev $(if $(TORCH),.venv/.torch)
	$(BIN)/python -m pytest -n 2

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.base
	$(INSTALL) taichi==1.7.4 jax
	$(BIN)/python benchmarks/run.py

clean:
	rm -rf .venv build

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	@touch $@

.venv/.dev: .venv/.base
	$(INSTALL) --editable '.[dev,nvrtc]'
	@touch $@

.venv/.torch: | .venv/.dev
	$(INSTALL) '$(TORCH)' && touch $@ || echo 'Could not install $(TORCH): the tests that need it will be skipped.'
