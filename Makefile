PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-system test-lowest test-wheel lint docs

demo: .venv/.base
	$(BIN)/unskew compare demo --out runs/demo --methods local,fedavg,dfl \
		--backbone tiny --rounds 16 --evaluate-every 2 --seeds 2 --lr 0.1

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# Needs nginx, Chromium and the project's git history.
test-system: .venv/.dev
	$(BIN)/pytest -m system

# Every dependency at the lowest version that pyproject.toml allows, in a venv of its own.
LOWEST := .venv/lowest
test-lowest: .venv/.dev
	$(BIN)/uv venv --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --python $(LOWEST) --resolution lowest-direct --editable '.[flower,onnx]'
	$(BIN)/uv pip install --python $(LOWEST) --editable '.[flower,onnx,test]'
	OMP_NUM_THREADS=1 $(LOWEST)/bin/pytest --numprocesses 2 --dist loadfile

# The wheel as a user gets it. Without Flower, which holds them back, some dependencies are newer.
WHEEL := .venv/wheel
test-wheel: .venv/.dev
	$(BIN)/uv venv --clear --python $(BIN)/python $(WHEEL)
	$(BIN)/uv pip install --python $(WHEEL) '.[onnx,test]'
	OMP_NUM_THREADS=1 $(WHEEL)/bin/pytest --numprocesses 2 tests/test_command.py

docs: .venv/.dev
	$(BIN)/mkdocs build --strict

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
