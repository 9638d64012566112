PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test gpu

demo: .venv/installed
	$(BIN)/tzoo compare quickstart --out runs/quickstart

# The tests start many processes, and each would compile the package again without bytecode.
test: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n 2 --dist loadfile

# It installs nothing, so that it runs offline. PART=window runs one part alone.
gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) experiments/speed/gpu_parts.py $(PART)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[test]'
	touch $@ .venv/installed
