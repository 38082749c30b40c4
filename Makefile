PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-system lint

demo: .venv/.base
	$(BIN)/unskew compare demo --out runs/demo --methods local,fedavg,dfl \
		--backbone tiny --rounds 16 --evaluate-every 2 --seeds 2 --lr 0.1

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# Needs nginx and Chromium.
test-system: .venv/.dev
	$(BIN)/pytest -m system

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[dev]'
	touch $@ .venv/.base
