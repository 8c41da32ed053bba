PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# A third process fills the time in which another waits for a server or for a shared model.
TESTS := -m pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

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
	$(BIN)/python $(TESTS)

# The tests on the lowest versions that pyproject.toml allows, which downloads about 3 GB. What needs
# a later Python or torch runs afterwards in the usual environment, on its own library's lowest version.
LOWEST ?= runs/lowest
UV_INSTALL := $(BIN)/uv pip install --quiet --python
NEED_LATER := yolo or detr or test_families or test_lora or test_stacks or timm_saves or to_supervision
test-lowest: install
	$(BIN)/uv venv --quiet --allow-existing --python 3.10 $(LOWEST)
	$(UV_INSTALL) $(LOWEST) --resolution lowest-direct --editable ".[mqtt,onnx,opcua]"
	$(UV_INSTALL) $(LOWEST) hypothesis openpyxl playwright pycocotools pytest pytest-xdist ruff uv
	$(LOWEST)/bin/python $(TESTS) -k "not ($(NEED_LATER))" \
		--ignore-glob "*/test_yolo*.py" --ignore-glob "*/test_detr.py" --ignore-glob "*/test_families.py" \
		--ignore-glob "*/test_lora.py" --ignore-glob "*/test_stacks.py"
	$(UV_INSTALL) $(VENV) --target $(LOWEST)/later --no-deps --resolution lowest \
		$$(grep -oE '(onnxscript|transformers|ultralytics)>=[0-9.]+' pyproject.toml)
	PYTHONPATH=$(abspath $(LOWEST))/later $(BIN)/python $(TESTS) -k "$(NEED_LATER) or export or onnx"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
