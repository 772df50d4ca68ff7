PYTHON ?= python3
BIN := .venv/bin
# uv installs no bytecode, so with this set every new process would compile DSPy and torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/shotsmith demo

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=2 --dist=worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# uv installs torch and the rest in a fraction of pip's time.
$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/installed: pyproject.toml | $(BIN)/uv
	bash scripts/cpu_torch.sh $(BIN)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[local]'
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/uv
	bash scripts/cpu_torch.sh $(BIN)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[bench,finetune,dev]'
	touch $@ .venv/installed
