PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install demo demo-model test test-lowest lint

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

# The tests on the oldest Python and the lowest versions that pyproject.toml allows. It downloads
# about 3 GB. The oldest torch exports without onnxscript, so the newest tries its lowest version.
LOWEST ?= runs/lowest
test-lowest: install
	$(BIN)/uv venv --quiet --allow-existing --python 3.10 $(LOWEST)
	$(BIN)/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct \
		--editable ".[mqtt,onnx,transformers,yolo]"
	$(BIN)/uv pip install --quiet --python $(LOWEST) dill hypothesis pycocotools pytest pytest-xdist ruff
	$(LOWEST)/bin/python -m pytest --numprocesses 2 --dist loadfile
	$(BIN)/uv pip install --quiet --python $(VENV) --target $(LOWEST)/beside --no-deps \
		$$($(BIN)/uv pip freeze --quiet --python $(LOWEST) | grep -E '^onnx(script|-ir)=')
	PYTHONPATH=$(LOWEST)/beside $(BIN)/python -m pytest -k "export or onnx"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
