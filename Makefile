PYTHON ?= python3
BIN := .venv/bin
export PATH := $(abspath $(BIN)):$(PATH)
# The tests start hundreds of processes, and each would compile what it imports anew.
unexport PYTHONDONTWRITEBYTECODE

BENCHMARKS ?= lists trees growth scaling small shm network redistribute sharded_mlp layers weight_sync torch_backend jax_step
NATIVE := CMakeLists.txt $(shell find collectives -name '*.cpp' -o -name '*.h' -o -name CMakeLists.txt)

.PHONY: demo test soak bench package reference docs lint install

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(BIN)/pytest -n 2 --dist worksteal

soak: install
	$(BIN)/pytest -m soak
	COLLECTIVES_REPLAY=0 $(BIN)/pytest -n 2

bench: install
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

package: install
	$(BIN)/python -m tests.package.check

reference: install
	$(BIN)/python -m tests.test_reference

docs: install
	$(BIN)/mkdocs build --strict

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.package

.venv/.requirements: requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --requirement $<
	touch $@

.venv/.package: .venv/.requirements pyproject.toml $(NATIVE)
	$(BIN)/pip install --quiet --no-build-isolation --no-deps -Cbuild-dir=build/dev --editable .
	touch $@

include $(wildcard make/*.mk)
