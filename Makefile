PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install demo demo-model test lint

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/orthokeep demo

# The base model that the demo ships. It takes about a quarter of an hour on two cores.
demo-model: install
	rm -rf runs/demo-belt
	$(BIN)/orthokeep simulate --exclude can --seconds 500 --out runs/demo-belt
	$(BIN)/orthokeep train runs/demo-belt --backbone small --image-size 416 --overhead \
		--budget 550kB --out src/orthokeep/study/demonstration/base.safetensors

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
