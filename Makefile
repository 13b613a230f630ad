# Each target builds .venv first, so a new machine needs only Python 3.11 or later and make.

PYTHON ?= python3
# For the tests of the bridges, which skip without them. `make test PEERS=` leaves them out.
PEERS ?= torch==2.13.0 jax==0.10.2
# What `make diff-emitted` compares the working tree with.
REV ?= HEAD

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: check test lint diff-emitted bench clean

check: .venv/.base
	$(BIN)/adcc gradcheck --eps 1e-8 kernels

test: .venv/.dev $(if $(PEERS),.venv/.peers)
	$(BIN)/python -m compileall -q adcc
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

diff-emitted: .venv/.dev $(if $(PEERS),.venv/.peers)
	$(BIN)/python tools/diff_emitted.py --revision $(REV)

bench: .venv/.base
	$(INSTALL) taichi==1.7.4 $(PEERS)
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

.venv/.peers: | .venv/.dev
	$(INSTALL) $(PEERS) && touch $@ || echo 'Could not install $(PEERS): the tests that need them will be skipped.'
