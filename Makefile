# ARGS goes to the command, as in: make train ARGS="-i notes.txt -e d6 -x 500"
PYTHON := .venv/bin/python
SEEDS := 1 2
OUT := runs/compare
CUDA := $(wildcard kernels/src/* tests/sim/*.h tests/sim/*.cuh)

.PHONY: train test lint format bench compare

train: .venv/installed
	$(PYTHON) train.py -r 1 $(ARGS)

test: .venv/installed-dev
	$(PYTHON) -m pytest -n auto --maxprocesses 4 $(ARGS)

lint: .venv/installed-dev
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	.venv/bin/clang-format --dry-run --Werror $(CUDA)
	$(PYTHON) -m mypy

format: .venv/installed-dev
	$(PYTHON) -m ruff format .
	.venv/bin/clang-format -i $(CUDA)

bench: .venv/installed-dev
	$(PYTHON) -m tests.bench $(ARGS)

# -y 1 makes a second call pick up where the first stopped.
compare: .venv/installed
	for seed in $(SEEDS); do \
	    $(PYTHON) train.py -s 0 $(ARGS) -r 0 --seed $$seed -y 1 -o "$(OUT)/softmax-$$seed" && \
	    $(PYTHON) train.py -s 0 $(ARGS) $(RELU_ARGS) -r 1 --seed $$seed -y 1 -o "$(OUT)/relu-$$seed" || exit; \
	done
	$(PYTHON) train.py compare $(foreach arm,softmax relu,$(SEEDS:%="$(OUT)/$(arm)-%")) -o "$(OUT)/compare.png"

$(PYTHON):
	python3 -m venv .venv

.venv/installed: pyproject.toml | $(PYTHON)
	$(PYTHON) -m pip install -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(PYTHON)
	$(PYTHON) -m pip install -e ".[dev]"
	touch $@ .venv/installed
