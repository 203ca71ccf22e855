# Each target sets up all that it needs in .venv. It takes Python 3.12 or later and a C++17 compiler.
PYTHON ?= python3
# The version that the tests are run with. `make test TORCH=torch` takes the newest.
TORCH ?= torch==2.16.0
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml setup.py CMakeLists.txt $(wildcard csrc/* csrc/*/*)

.PHONY: demo test bench

demo: .venv/with-train
	$(BIN)/opdkern train opd-demo

test: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2

bench: .venv/with-bench
	$(BIN)/python -m benchmarks.race

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/with-%: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[$*]"
	touch $@
