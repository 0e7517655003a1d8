# ARGS goes to the command, as in: make train ARGS="-i notes.txt -e d6 -x 500"
PYTHON := .venv/bin/python
ATTENTIONS := softmax relu
SEEDS := 1 2
OUT := runs/compare
CUDA := $(wildcard kernels/src/*.cu kernels/src/*/*.cu kernels/src/*/*.cuh tests/sim/*.h tests/sim/*.c*)

.PHONY: train test lint format bench compare

train: .venv/installed
	$(PYTHON) train.py $(if $(filter --attention%,$(ARGS)),,-r 1) $(ARGS)

test: .venv/installed-dev
	$(PYTHON) -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

# mypy and import-linter need the source in a folder called llmcupy, so they get a copy.
lint: .venv/installed-dev
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	.venv/bin/clang-format --dry-run --Werror $(CUDA)
	rm -rf build/lint/llmcupy
	mkdir -p build/lint/llmcupy
	cp pyproject.toml build/lint
	cp -R *.py data kernels model run build/lint/llmcupy
	cd build/lint && ../../$(PYTHON) -m mypy
	cd build/lint && ../../.venv/bin/lint-imports --no-logo

format: .venv/installed-dev
	$(PYTHON) -m ruff format .
	.venv/bin/clang-format -i $(CUDA)

bench: .venv/installed-dev
	$(PYTHON) -m tests.bench $(ARGS)

# Python splits ATTENTIONS as a shell would, but minds no bracket or star. RELU_ARGS follows relu.
export ATTENTIONS RELU_ARGS
ENTRIES = import os, shlex; parts = [word.partition(" -") for word in shlex.split(os.environ["ATTENTIONS"])]; \
    own = {"relu": os.environ["RELU_ARGS"]}; \
    print(shlex.join((name + " " + own.get(name, "")).strip() + dash + flags for name, dash, flags in parts))

compare: .venv/installed
	@eval "set -- $$($(PYTHON) -c '$(ENTRIES)')"; \
	exec $(PYTHON) train.py sweep $(ARGS) --vary attention "$$@" --seeds $(SEEDS) -o "$(OUT)"

$(PYTHON):
	python3 -m venv .venv

.venv/installed: pyproject.toml | $(PYTHON)
	$(PYTHON) -m pip install -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(PYTHON)
	$(PYTHON) -m pip install -e ".[dev]"
	touch $@ .venv/installed
